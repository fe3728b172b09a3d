"""A model as each protocol sees it, whether a session or a function is behind it."""

from collections.abc import Callable, Mapping

from asyncnnfw import InputError, Outputs, Session, TensorInfo
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.serve._functions import Function
from asyncnnfw.serve._sequences import Sequences, Step
from asyncnnfw.serve._traffic import Tally


class Model:
    def __init__(
        self,
        name: str,
        source: Session | Function,
        sequences: Sequences | None,
        describe: Callable[[], dict[str, str]],
        http: Tally,
        grpc: Tally,
    ) -> None:
        self.name = name
        self.source = source
        self.session = None if isinstance(source, Function) else source
        """A request that is in no sequence may go straight to this."""
        self.sequences = sequences
        """None if the model has no state."""
        self.http, self.grpc = http, grpc
        self._describe = describe

    @property
    def parameters(self) -> dict[str, str]:
        """What its metadata says of the file that is live."""
        return self._describe()

    @property
    def platform(self) -> str:
        return self.session.engine if self.session else "python"

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self.source.inputs

    @property
    def optional_inputs(self) -> tuple[TensorInfo, ...]:
        return self.session.optional_inputs if self.session else ()

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self.source.outputs

    async def run(
        self,
        inputs: Mapping[str, Array],
        timeout: float | None,
        priority: int,
        step: Step | None = None,
    ) -> Outputs:
        if step:
            if self.sequences is None:
                raise InputError(
                    f"model {self.name!r} carries no state, so it takes no sequences; "
                    "leave sequence_id out, or open the model with the state option"
                )
            return await self.sequences.run(step, inputs, timeout, priority)
        if self.session:
            return await self.session.run(inputs, timeout=timeout, priority=priority)
        return await self.source.run(inputs, timeout=timeout)

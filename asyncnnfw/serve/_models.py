"""Gives the protocols one interface to a session, a function or a model that takes text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from asyncnnfw import Embedder, Generator, InputError, Outputs, Reranker, Session, TensorInfo
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.serve._functions import Function
from asyncnnfw.serve._observing import current_observation
from asyncnnfw.serve._peers import Peer
from asyncnnfw.serve._responses import ResponseCounts
from asyncnnfw.serve._sequences import Sequences, SequenceStep

TextModel: TypeAlias = Generator | Embedder | Reranker
Opened: TypeAlias = Session | TextModel
Servable: TypeAlias = Opened | Function
# For each kind of model that takes text: what it does, its table in the config, and its routes.
TEXT_KINDS: Mapping[type, tuple[str, str, str]] = {
    Generator: ("generate", "generators", "/v1/completions or /v1/chat/completions"),
    Embedder: ("embed", "embedders", "/v1/embeddings"),
    Reranker: ("rerank", "rerankers", "/v1/rerank"),
}
_UNKNOWN = Peer()


def engine_of(served: Servable) -> str:
    if isinstance(served, Session | Embedder | Reranker):
        return served.engine
    return "onnxruntime" if isinstance(served, Generator) else "python"


@dataclass(eq=False)
class Model:
    name: str
    source: Servable
    sequences: Sequences | None  # This is None if the model has no state.
    get_hashes: Callable[[], dict[str, str]]
    http: ResponseCounts
    grpc: ResponseCounts

    def __post_init__(self) -> None:
        # A request that is in no sequence may go straight to the session.
        self.session = self.source if isinstance(self.source, Session) else None

    @property
    def platform(self) -> str:
        return engine_of(self.source)

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return () if isinstance(self.source, TextModel) else self.source.inputs

    @property
    def optional_inputs(self) -> tuple[TensorInfo, ...]:
        return self.session.optional_inputs if self.session else ()

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return () if isinstance(self.source, TextModel) else self.source.outputs

    async def run(
        self,
        inputs: Mapping[str, Array],
        timeout: float | None,
        priority: int,
        step: SequenceStep | None = None,
        peer: Peer = _UNKNOWN,
    ) -> Outputs:
        if isinstance(self.source, TextModel):
            verb, _, routes = TEXT_KINDS[type(self.source)]
            raise InputError(
                f"model {self.name!r} {verb}s text, and takes no tensors; post to {routes}"
            )
        if step:
            if self.sequences is None:
                raise InputError(
                    f"model {self.name!r} carries no state, so it takes no sequences; "
                    "leave sequence_id out, or open the model with the state option"
                )
            outputs = await self.sequences.run(step, peer, inputs, timeout, priority)
        elif self.session:
            outputs = await self.session.run(inputs, timeout=timeout, priority=priority)
        else:
            return await self.source.run(inputs, timeout=timeout)
        if observation := current_observation.get():
            observation.note(outputs)
        return outputs

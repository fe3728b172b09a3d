"""Everything that is known of a model before it is tried."""

from dataclasses import dataclass, replace
from typing import Self

from asyncnnfw._engines.base import Engine
from asyncnnfw._engines.model import Model
from asyncnnfw._errors import InputError, ModelError
from asyncnnfw._models.source import CODE, ModelSource
from asyncnnfw._opening.code import CodeEngine
from asyncnnfw._opening.modules import CodeProof
from asyncnnfw._opening.padding import choose_padding
from asyncnnfw._opening.visible import VisibleTensors, engine_outputs
from asyncnnfw._options import BatchPolicy, Options
from asyncnnfw._proof.analysis import Analysis
from asyncnnfw._proof.survey import Survey, survey
from asyncnnfw._runtime.layout import BatchLayout, MayShare, Padding
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._tensors.lists import TensorList, list_tensors
from asyncnnfw._tensors.requests import RequestReader
from asyncnnfw._trials.axes import Axes, chosen_axes
from asyncnnfw._trials.runner import Request
from asyncnnfw._trials.samples import Samples


@dataclass(frozen=True)
class Description:
    inputs: TensorList
    outputs: TensorList
    visible: VisibleTensors
    stored_outputs: tuple[TensorInfo, ...]
    """These keep their quantization, even under float_io."""
    asked: BatchPolicy | None
    analysis: Analysis
    axes: Axes
    samples: Samples
    padding: Padding
    """How rows would be padded, if the trials agree. It has no values if they are not to be."""
    why_unpadded: str | None
    most_rows: int
    """The largest batch for which the proof holds."""
    may_share: MayShare | None

    @classmethod
    def of(cls, model: Model, source: ModelSource, options: Options, engine: Engine) -> Self:
        if not model.outputs:
            raise ModelError(f"{source.label} has no outputs")
        inputs = list_tensors("input", model.inputs)
        outputs = engine_outputs(model.outputs, source.interface)
        asked = options.policy
        axis = asked.axis if asked else 0
        chosen = chosen_axes(inputs, outputs, axis)[0] if asked else None
        tensors, where = (inputs.infos, outputs.infos), _engine_and_devices(engine, options)
        code = engine.proof if isinstance(engine, CodeEngine) else CodeProof()
        if isinstance(engine, CodeEngine):
            found = Survey([info.shape for info in inputs.infos], code.analysis, graph=code.graph)
        else:
            found = survey(source, options.signature or "", *tensors, chosen, engine=where)
        if model.optional_inputs and any(e.how == "replace" for e in found.analysis.edits or ()):
            # The operand that lifting would replace may be one that a request overrides.
            found = survey(source, "", *tensors, chosen, may_lift=False, engine=where)
        visible = VisibleTensors.of(model, source.interface, found)
        if unranked := [info.name for info in visible.inputs.infos if info.shape is None]:
            found = Survey(found.shapes)
        axes, analysis = Axes.find(inputs, outputs, axis, found), found.analysis
        if unranked:
            obstacle = f"input {unranked[0]!r} has no declared rank; to batch, set input_shapes="
            axes = replace(axes, obstacle=obstacle, row_by_row=False)
        samples = Samples(
            list_tensors("input", model.stored_inputs).infos,
            [info.dtype for info in inputs.infos],
            axes,
            _read_examples(options.all_examples, visible, axes),
            analysis.wanted_sizes,
            found.categories,
            rows_hold_no_sizes=analysis.proves,
            examples_only=source.format == CODE and not (asked and asked.verify),
        )
        padding = choose_padding(inputs, samples, asked, found, where)
        stored = engine_outputs(model.stored_outputs, source.interface).infos
        return cls(
            inputs,
            outputs,
            visible,
            stored,
            asked,
            analysis,
            axes,
            samples,
            *padding,
            code.most_rows,
            code.may_share,
        )

    @property
    def layout(self) -> BatchLayout:
        axes = self.axes
        tensors = self.inputs.infos, self.outputs.infos
        return BatchLayout(
            *tensors,
            axes.inputs,
            axes.outputs,
            axes.same_rows,
            axes.per_row,
            may_share=self.may_share,
        )

    def reader(self, any_rows: bool) -> RequestReader:
        return self.visible.reader(self.axes, any_rows)

    def after_lifting(
        self, model: Model, source: ModelSource, options: Options, engine: Engine
    ) -> Self:
        """Analyses the rewritten graph, since that is the one that will serve."""
        where, axes = _engine_and_devices(engine, options), dict(enumerate(self.axes.inputs))
        inputs, outputs = list_tensors("input", model.inputs), list_tensors("output", model.outputs)
        found = survey(source, "", inputs.infos, outputs.infos, axes, engine=where)
        padding, why_not = choose_padding(self.inputs, self.samples, self.asked, found, where)
        return replace(self, analysis=found.analysis, padding=padding, why_unpadded=why_not)


def _engine_and_devices(engine: Engine, options: Options) -> str:
    return " ".join([engine.name, *(device.kind for device in options.devices)])


def _read_examples(given: list[object], visible: VisibleTensors, axes: Axes) -> list[Request]:
    """Leaves out optional inputs, which no request that shares a batch has."""
    reader = visible.reader(axes, any_rows=not axes.obstacle)
    examples: list[Request] = []
    for number, example in enumerate(given):
        try:
            arrays = [reader.array(*item) for item in enumerate(reader.by_position(example))]
        except InputError as error:
            raise InputError(f"examples[{number}] is not a request: {error}") from None
        arrays = reader.with_state(arrays)
        pairs = zip(arrays, axes.inputs, strict=True)
        if any(axis is not None and not array.shape[axis] for array, axis in pairs):
            raise InputError(f"examples[{number}] has no rows; give a request with data in it")
        examples.append(arrays)
    return examples

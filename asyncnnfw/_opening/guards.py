"""Sets up the guard that goes on comparing an accelerator with the CPU while it serves."""

from dataclasses import replace

from asyncnnfw._opening.description import Description
from asyncnnfw._opening.devices import Devices, Placement
from asyncnnfw._opening.plan import DevicePlan
from asyncnnfw._opening.wrapping import input_limits
from asyncnnfw._runtime.layout import Guard
from asyncnnfw._trials.comparison import FLOAT16, FLOAT32, INT8, rule_for
from asyncnnfw._trials.devices import cpu_answers
from asyncnnfw._trials.runner import TrialRunner

# The rows that must agree in a range before it is trusted, and again after one has not. Whether
# float16 overflows depends on more than a row's range, so one row says little there. A row that
# differs in int8 is a close call, which says nothing of the next.
_ROWS_TO_TRUST = {FLOAT32: (1, 32), FLOAT16: (32, 256), INT8: (1, 0)}
_WITH_INT64 = {"CUDA", "MIGraphX"}  # Other devices compute it in 32 bits.


def guard_for(
    model: Description,
    plan: DevicePlan,
    placement: Placement,
    devices: Devices,
    cpu: TrialRunner | None,
) -> Guard | None:
    """Without a `cpu` to compare with, it checks batches against the device's own lone rows."""
    names, outputs = [info.name for info in model.inputs.infos], model.stored_outputs
    rules = [rule_for(FLOAT16, info, ()) for info in outputs]
    # LiteRT compiles for each shape on a GPU too.
    compiles = placement.fixed_shapes or devices.engine.name == "litert"
    batches = Guard(str(placement.device), FLOAT16.name, names, rules, compiles)
    tolerance = devices.tolerance(placement) if devices.compares(placement) else None
    if not (tolerance and cpu and (reference := devices.reference())):
        in_half = bool(tolerance) and placement.device.kind == "npu"
        return replace(batches, in_half=in_half) if in_half or plan.policy.guard_shapes else None
    answers = cpu_answers(cpu, model.samples, plan.policy.merge)
    # An int8 weight widens the tolerance, and keeps nothing else from overflowing.
    in_half = tolerance is FLOAT16 or devices.computes_in_half(placement)
    rows_to_trust, rows_after_fault = _ROWS_TO_TRUST[FLOAT16 if in_half else tolerance]
    has_int64 = placement.settings.get("provider") in _WITH_INT64
    is_serving = any(reference.placement is each for each in devices.placements)
    reference, scored = devices.scoring_reference or (reference, [])
    return replace(
        batches,
        precision=tolerance.name,
        rules=[
            replace(rule_for(tolerance, info, [a.outputs[i] for a in answers]), is_strict=True)
            for i, info in enumerate(outputs)
        ],
        cpu=reference.model.runner(),
        scored_outputs=scored,
        cpu_threads=1 if is_serving else reference.placement.threads[-1],
        rows_to_trust=rows_to_trust,
        rows_after_fault=rows_after_fault,
        in_half=in_half,
        input_limits=() if has_int64 else input_limits(devices.source, model.inputs.infos),
        # What int8 explains could hide another row's share in a result.
        inner=batches if tolerance is INT8 and plan.policy.guard_shapes else None,
    )

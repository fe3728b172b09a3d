"""The record of what was decided at open. A pool is started from it, and it can be stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from asyncnnfw._opening.description import Description
from asyncnnfw._options import Batching, Device, Evidence
from asyncnnfw._runtime.layout import BatchLayout, DevicePolicy, Padding
from asyncnnfw._trials.runner import Request


@dataclass(frozen=True)
class DevicePlan:
    """How one device batches, and on what grounds."""

    policy: DevicePolicy
    evidence: Evidence | None = None
    padding: Padding = field(default_factory=Padding)
    reason: str | None = None
    warm_up: Sequence[Request] = ()
    """Requests that ran well, for the other workers to see before they serve."""
    compiled_lengths: Sequence[int] = ()
    """The device has compiled these of the policy's lengths so far."""

    @property
    def batching(self) -> Batching:
        policy = self.policy
        rows = policy.max_rows or 1
        # Without evidence, `merge` serves only to pad rows and to run them one at a time.
        enabled = policy.merge and self.evidence is not None
        padding = self.padding.evidence if policy.pad else None
        return Batching(enabled, rows, self.reason, self.evidence, policy.max_seconds, padding)


@dataclass(frozen=True)
class Plan:
    model: Description
    layout: BatchLayout
    devices: Mapping[Device, DevicePlan]
    lifted: bool
    """Whether it holds for a copy of the model that was rewritten to take any number of rows."""

    @classmethod
    def of(cls, model: Description, devices: Mapping[Device, DevicePlan], lifted: bool) -> Self:
        """Finds the one layout that suits all of the devices, which may batch differently."""
        plans = devices.values()
        merges = [plan.policy.merge for plan in plans]
        splittable = model.axes.row_by_row or all(merges)
        expected, fault = model.analysis.expected, model.analysis.fault
        if any(plan.evidence for plan in plans) and not (fault and fault.in_shape):
            # Batching relies on every output's rows, whether or not the graph could show them.
            inputs, outputs = (
                [(i, axis) for i, axis in enumerate(axes) if axis is not None]
                for axes in (model.axes.inputs, model.axes.outputs)
            )
            rows, same_rows = dict.fromkeys(outputs, inputs[0]), [(at, inputs[0]) for at in inputs]
            expected = replace(expected, rows=rows, same_rows=same_rows)
        layout = replace(
            model.layout,
            has_rows=splittable or any(merges),
            splittable=splittable,
            padding=next((plan.padding for plan in plans if plan.policy.pad), Padding()),
            expected=expected,
            nan_runs_alone=model.analysis.unsteady_on_nan,
        )
        return cls(model, layout, devices, lifted)

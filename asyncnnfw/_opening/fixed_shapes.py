"""The batch sizes and lengths of a device that compiles the model anew for each shape.

The usual trials run dozens of shapes, so they run on the CPU. The device then gets a few shapes,
and each is checked against the device's own lone results.
"""

import bisect
import numbers
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from asyncnnfw._errors import Crash, InferenceError, InputError, UnsupportedError
from asyncnnfw._opening.batching import ladder
from asyncnnfw._opening.description import Description
from asyncnnfw._opening.plan import DevicePlan
from asyncnnfw._options import Options, require
from asyncnnfw._runtime.layout import DevicePolicy
from asyncnnfw._tensors import made_up
from asyncnnfw._trials.comparison import FLOAT16, compare
from asyncnnfw._trials.costs import LARGEST_BATCH, Costs
from asyncnnfw._trials.devices import ACCEPT
from asyncnnfw._trials.rows import run_alone
from asyncnnfw._trials.runner import RUN_FAILURES, Request, Sample, TrialRunner, Unsafe, Untestable

# A model keeps 32 compiled shapes. See ShapeCache in csrc/engines/fixed_shapes.h.
_MOST_SIZES, _MOST_LENGTHS = 4, 8
_LARGEST = 16  # Rows, by default.
_SHORTEST, _LONGEST = 32, 1 << 24
_ROWS = 3  # Different ones in a trial batch.


def chosen_lengths(options: Options) -> list[int]:
    value = (options.engine_options or {}).get("lengths", ())
    lengths = list(value) if isinstance(value, list | tuple) else [None]
    wanted = f"a list of up to {_MOST_LENGTHS} whole numbers from 1 to {_LONGEST}"
    valid = all(isinstance(n, numbers.Integral) and 0 < int(n) <= _LONGEST for n in lengths)
    require(valid and len(lengths) <= _MOST_LENGTHS, "lengths", value, wanted)
    return sorted({int(n) for n in lengths if n})


def for_the_cpu(model: Description) -> Description:
    """Even rows that run singly need padding, which only a trial of batches verifies."""
    singly = model.asked is not None and model.asked.max_size == 1
    return (
        replace(model, asked=replace(model.asked, max_size=2)) if singly and model.asked else model
    )


def try_fixed_shapes(
    trials: TrialRunner,
    cpu: TrialRunner,
    model: Description,
    plan: DevicePlan,
    options: Options,
    strict: bool,
) -> DevicePlan:
    """Compiles and checks the shapes of a `planned` device. See _ShapeTrial for `strict`."""
    groups = []
    with suppress(Untestable):
        groups = run_alone(cpu, model.samples, briefly=True) if plan.policy.merge else []
    if not groups:
        return replace(plan, warm_up=_compile_lone_requests(trials, model))
    trial = _ShapeTrial(trials, model, plan, chosen_lengths(options), strict)
    return trial.confirmed([[sample.inputs for sample in group] for group in groups])


def planned(on_cpu: DevicePlan, model: Description, chosen: Sequence[int]) -> DevicePlan:
    """Adds to the CPU's plan the sizes and lengths that the device should see."""
    policy = on_cpu.policy
    if not policy.merge:
        return DevicePlan(DevicePolicy(max_rows=policy.max_rows), reason=on_cpu.reason)
    assert model.asked is not None
    if (fixed := model.axes.rows or 1) > 1:
        sizes, rows = [fixed], policy.max_rows
    else:
        sizes = ladder(rows := int(model.asked.max_size or _LARGEST), 4, _MOST_SIZES)
    lengths = _lengths(chosen, model) if policy.pad else []
    own = DevicePolicy(True, rows, sizes, pad=policy.pad, max_delay=policy.max_delay)
    own = replace(own, lengths=lengths, guard_shapes=sizes[0] == 1 and bool(model.asked.verify))
    if sizes == [1]:
        return DevicePlan(own, padding=on_cpu.padding, reason="max_size is 1")
    return replace(on_cpu, policy=own, warm_up=())


def _lengths(chosen: Sequence[int], model: Description) -> list[int]:
    """Adds lengths by doubling, as far as `input_shapes=` allows."""
    bounds = model.visible.interface.bounds
    ends = [sizes[-1] for (i, axis), sizes in bounds.items() if (i, axis) in _padded_axes(model)]
    most = min([*ends, *(sizes[-1] for sizes in model.padding.lengths.values()), _LONGEST])
    lengths = list(chosen or [_SHORTEST])
    while lengths[-1] < most:
        lengths.append(2 * lengths[-1])
    return [*(length for length in lengths if length < most), most]


def _padded_axes(model: Description) -> list[tuple[int, int]]:
    return [(i, axis) for i in model.padding.values for axis in model.axes.lengths[i]]


def padding_as(trials: TrialRunner, plan: DevicePlan) -> TrialRunner:
    """Trials that pad as the device's workers will."""
    layout = replace(trials.layout, padding=plan.padding)
    return replace(trials, layout=layout, lengths=plan.policy.lengths)


def _compile_lone_requests(trials: TrialRunner, model: Description) -> list[Request]:
    """With no batch to try, this finds out whether the device lacks an operator.

    It compiles the shapes of the examples too, and returns a request that ran, if any did.
    """
    samples, ran = model.samples, []
    whole = samples.whole_request()
    requests = _one_of_each_shape(samples.examples or ([whole] if whole else []))
    for done, request in enumerate(requests):
        trials.job.step("Compiling", done, len(requests))
        with suppress(InferenceError, InputError, Crash):  # These values may be at fault.
            trials.run(request)
            ran.append(request)
    if not requests and trials.is_isolated and not made_up.too_large(samples.inputs):
        with suppress(InferenceError, InputError, Crash):
            trials.run(samples.ones())
    return ran[:1]


def _shapes(request: Request) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in request)


def _one_of_each_shape(requests: Sequence[Request]) -> list[Request]:
    return list({_shapes(request): request for request in requests}.values())[:_MOST_LENGTHS]


@dataclass
class _ShapeTrial:
    """Compiles and checks each shape of a plan."""

    trials: TrialRunner
    model: Description
    plan: DevicePlan
    chosen: Sequence[int]
    strict: bool
    """Whether to refuse a device that is wrong at the smallest size."""
    _sizes: list[int] = field(default_factory=list)
    """These are the plan's batch sizes that have not failed."""
    _samples: dict[object, list[Sample]] = field(default_factory=dict)
    _reason: str | None = None
    _costs: Costs | None = None
    _warm_up: Sequence[Request] = ()

    def confirmed(self, groups: Sequence[Sequence[Request]]) -> DevicePlan:
        """Removes from the plan the shapes that do not work. The CPU ran each group's rows."""
        try:
            return self._confirmed([self._telling(rows) for rows in groups])
        except Unsafe as unsafe:
            raise UnsupportedError(f"{unsafe}; use device='cpu'; {ACCEPT}") from None

    def _telling(self, rows: Sequence[Request]) -> Sequence[Request]:
        mask = self.plan.padding.mask
        return ([row for row in rows if mask is None or row[mask].flat[:1].any()] or rows)[:_ROWS]

    def _confirmed(self, groups: Sequence[Sequence[Request]]) -> DevicePlan:
        policy, rows = self.plan.policy, groups[0]
        room = LARGEST_BATCH // max(sum(array.nbytes for array in rows[0]), 1)
        self._sizes = [size for i, size in enumerate(policy.sizes) if size <= room or i == 0]
        lengths, first = list(policy.lengths), self._first_lengths(rows[0])
        work: list[tuple[Sequence[Request], int | None]] = [(rows, length) for length in first]
        if not work:
            work = [(each, None) for each in {_shapes(each[0]): each for each in groups}.values()]
        for done, (rows, length) in enumerate(work):
            try:
                self._compile_sizes(rows, length, done, len(work))
            except RUN_FAILURES as error:
                if length is None or self.chosen:
                    shape = f"length {length}" if length else "a request that the CPU runs"
                    raise UnsupportedError(f"the device fails on {shape}: {error}") from None
                # It is taken to be beyond the most that the model takes.
                lengths = lengths[: lengths.index(length)]
                break
        if not self._warm_up:
            try:
                self._compile_sizes(rows, None, 0, 1)
            except RUN_FAILURES as error:
                raise UnsupportedError(
                    f"the device fails on a request that the CPU runs: {error}"
                ) from None
        most = min(policy.max_rows or 1, self._sizes[-1])
        policy = replace(policy, sizes=self._sizes, max_rows=most, lengths=lengths)
        if self._costs:
            policy = replace(policy, seconds=self._costs.seconds[self._sizes[0]])
        if self._costs and 1 in self._costs.seconds and len(self._costs.seconds) > 1:
            policy = replace(policy, free_elements=self._costs.free_elements())
        return replace(
            self.plan,
            policy=policy,
            evidence=None if self._sizes == [1] else self.plan.evidence,
            reason=self._reason or self.plan.reason,
            warm_up=self._warm_up,
            compiled_lengths=[length for length in first if length in lengths],
        )

    def _compile_sizes(
        self, rows: Sequence[Request], length: int | None, done: int, total: int
    ) -> None:
        """Raises if the smallest size fails. Any other that fails is dropped, with the larger."""
        is_first, count = not self._warm_up, len(self.plan.policy.sizes)
        trials = replace(self.trials, lengths=[length] if length else ())
        samples: list[Sample] = []
        for place, size in enumerate(self._sizes):
            self.trials.job.step("Compiling", done * count + place, total * count)
            try:
                if not samples:
                    samples = self._alone(rows, length)
                batch = self._check(trials, samples, size)
                if is_first and place < 2:
                    self._time(batch, size)
            except (Unsafe, *RUN_FAILURES) as error:
                if place == 0:
                    raise
                self._sizes = self._sizes[:place]
                failure = f"the device cannot run a batch of {size} rows: {error}"
                self._reason = str(error) if isinstance(error, Unsafe) else failure
                return
            self._warm_up = self._warm_up or [batch]

    def _alone(self, rows: Sequence[Request], length: int | None) -> list[Sample]:
        """Runs each row as a lone request would be run: cut or padded to the length."""
        if length and length < (own := self._length(rows[0])):
            resized = self.model.samples.resized
            rows = [resized(row, self.model.padding.values, (length - 0.5) / own) for row in rows]
        key = _shapes(rows[0])
        if key not in self._samples:
            self._samples[key] = [self.trials.alone(row) for row in rows]
        return self._samples[key]

    def _length(self, row: Request) -> int:
        return max(row[i].shape[axis] for i, axis in _padded_axes(self.model))

    def _first_lengths(self, row: Request) -> Sequence[int]:
        """Chooses the lengths to compile now: the user's, or those that span the examples."""
        if not (lengths := self.plan.policy.lengths):
            return []
        if self.chosen:
            return sorted({min(length, lengths[-1]) for length in self.chosen})
        seen = [self._length(each) for each in self.model.samples.examples or [row]]
        first, last = (bisect.bisect_left(lengths, length) for length in (min(seen), max(seen)))
        return lengths[first : last + 1][-_MOST_LENGTHS:]

    def _check(self, trials: TrialRunner, samples: Sequence[Sample], size: int) -> Request:
        members = [samples[i % len(samples)] for i in range(size)]
        batch = trials.merge([sample.inputs for sample in members])
        results = trials.results(batch)
        assert self.model.asked is not None
        checked = self.strict if size == self._sizes[0] else self.model.asked.verify
        alone = [sample.outputs for sample in members]
        if checked and (fault := compare(alone, results, trials.outputs, FLOAT16)):
            padded = f" of length {trials.lengths[0]}" if trials.lengths else ""
            rows = f"a batch of {size} rows" if size > 1 else "a row"
            raise Unsafe(f"the device gets {rows}{padded} wrong: {fault}")
        return batch.inputs

    def _time(self, batch: Request, size: int) -> None:
        pairs = zip(batch, self.model.axes.inputs, strict=True)
        elements = sum(array.size for array, axis in pairs if axis is not None)
        self._costs = self._costs or Costs(elements // size)
        self.trials.run(batch)  # The first run also compiled it.
        self._costs.seconds[size] = self.trials.seconds

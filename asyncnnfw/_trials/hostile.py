"""Tries a model whose graph proves nothing, by running a fixed row among hostile neighbours.

At one batch size and place, an engine does the same arithmetic on a row whatever the other rows
hold. So a change in more than the last bits of that row's result shows that they affect it.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from asyncnnfw._errors import Crash
from asyncnnfw._tensors.dtypes import Array, is_float, is_text
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._trials.comparison import EXACT, HALF_ROUNDING, LAST_BITS, ROUNDING, compare, largest
from asyncnnfw._trials.runner import RUN_FAILURES, Request, Sample, TrialRunner, Unsafe, Untestable
from asyncnnfw._trials.samples import ASK_FOR_EXAMPLES

_ROWS = 3
_MOST_CRASHES = 3
_MODERATE = 1e7

Change = Callable[[Array, np.random.Generator], object]


def _spike(x: Array, random: np.random.Generator) -> Array:
    return np.where(np.arange(x.size).reshape(x.shape) == random.integers(x.size or 1), 1e6, x)


def _noise(scale: float, shift: float = 0) -> Change:
    return lambda x, random: scale * random.uniform(shift - 1, shift + 1, x.shape)


def _nearly(share: float) -> Change:
    return lambda x, random: x + share * np.abs(x).max(initial=0) * random.uniform(-1, 1, x.shape)


def _all(value: float) -> Change:
    return lambda x, _: np.full(x.shape, value)


_FLOATS: dict[str, Change] = {
    "nearly equal": _nearly(1e-4),
    "similar": _nearly(3e-2),
    "zero": _all(0),
    "tiny": _noise(1e-20),
    "large": _noise(300, 1),
    "negative": _noise(1e4, -1),
    "spiked": _spike,
    "huge": _noise(1e30),
    "infinite": _all(np.inf),
    "negatively infinite": _all(-np.inf),
    "NaN": _all(np.nan),
}


def _edited(edit: Callable[[str], str]) -> Change:
    def change(x: Array, _: np.random.Generator) -> Array:
        texts = (t if isinstance(t, str) else t.decode(errors="replace") for t in x.flat)
        return np.array(list(map(edit, texts)), object).reshape(x.shape)

    return change


_TEXTS: dict[str, Change] = {
    "nearly equal": _edited(lambda text: text[:-1]),
    "empty": _edited(lambda _: ""),
    "long": _edited(lambda text: " ".join([text, *map(str, range(200))])),
    "foreign": _edited(lambda text: f"ÄÖ 東京 {text.upper()}!"),
}


def _integer_changes(dtype: np.dtype[np.generic]) -> dict[str, Change]:
    """They go from the mildest to the likeliest to fail a run."""
    if dtype.kind == "b":
        return {"false": _all(0), "true": _all(1)}
    limits = np.iinfo(dtype.name)

    def between(low: int, high: int) -> Change:
        low, high = max(low, limits.min), min(high, limits.max)
        return lambda x, random: random.integers(low, high, x.shape, dtype.name, endpoint=True)

    def nearly(x: Array, random: np.random.Generator) -> Array:
        return np.where(np.arange(x.size).reshape(x.shape) == x.size - 1, x ^ 1, x)

    return {
        "nearly equal": nearly,
        "zero": _all(0),
        "small": between(2, 9),
        "larger": between(10, 250),
        "large": between(1000, 30_000) if limits.max > 1000 else between(limits.max, limits.max),
        "negative": between(-9, -1 if limits.min else 0),
        "extreme": lambda x, random: random.choice(
            np.array([limits.min, limits.max], dtype), x.shape
        ),
    }


def _within(reach: int, change: Change) -> Change:
    def clipped(x: Array, random: np.random.Generator) -> Array:
        limits = np.iinfo(x.dtype.name)
        low = min(int(x.min(initial=0)), max(-reach, limits.min))
        high = max(int(x.max(initial=0)), min(reach, limits.max))
        return np.asarray(change(x, random)).astype(x.dtype).clip(low, high)

    return clipped


def _neighbours(
    trials: TrialRunner, row: Request, others: Sequence[Request]
) -> Iterator[tuple[str, Callable[[], Request]]]:
    """Yields a description of each kind of neighbour, and a function that makes one."""
    random = np.random.default_rng(0)

    def maker(change: Change, positions: Sequence[int]) -> Callable[[], Request]:
        def make() -> Request:
            with np.errstate(all="ignore"):
                return [
                    np.asarray(change(x, random)).astype(x.dtype) if i in positions else x
                    for i, x in enumerate(row)
                ]

        return make

    for other in others:
        yield "ordinary", lambda other=other: other  # type: ignore[misc]
    own = trials.axes.with_rows
    if floats := [i for i in own if is_float(row[i].dtype)]:
        yield from ((name, maker(change, floats)) for name, change in _FLOATS.items())
    # One at a time, since a value that one input refuses would hide what the others do.
    for i in (i for i in own if i not in floats):
        changes = _TEXTS if is_text(row[i].dtype) else _integer_changes(row[i].dtype)
        if trials.max_integer is not None and row[i].dtype.kind in "iu":
            changes = {name: _within(trials.max_integer, c) for name, c in changes.items()}
        yield from ((name, maker(change, [i])) for name, change in changes.items())


def try_hostile_neighbours(
    trials: TrialRunner, inputs: Sequence[TensorInfo], groups: Sequence[Sequence[Sample]], most: int
) -> None:
    """Raises Unsafe unless rows keep their results, and each output responds to an input."""
    if not trials.is_isolated and trials.max_integer is None:
        for info in (inputs[i] for i in trials.axes.with_rows):
            if info.dtype.kind in "iu" and not info.is_quantized:
                raise Untestable(
                    f"large values of {info.name!r} can only be tried in another process; "
                    "use isolation='auto'"
                )
    size = trials.axes.batch_size(min(_ROWS, most))
    trial = _Trial(trials, size)
    for samples in groups:
        trial.note_responses(samples[0].outputs, [sample.outputs for sample in samples])
        for sample, place in zip(samples, dict.fromkeys((0, size - 1, size // 2)), strict=False):
            others = [other.inputs for other in samples if other is not sample][:2]
            trial.surround(sample.inputs, place, others)
    for i, info in enumerate(trials.outputs):
        if i not in trial.responsive:
            raise Untestable(
                f"output {info.name!r} was the same for every trial input; {ASK_FOR_EXAMPLES}"
            )


class _Trial:
    def __init__(self, trials: TrialRunner, size: int) -> None:
        self._trials, self._size = trials, size
        self._crashes = 0
        self.responsive: set[int] = set()
        """The outputs that have had two different results, both finite."""

    def note_responses(self, usual: Request, results: Sequence[Request]) -> None:
        for i in set(range(len(usual))) - self.responsive:
            arrays = (result[i] for result in results)
            if any(_is_finite(a) and not np.array_equal(a, usual[i]) for a in arrays):
                self.responsive.add(i)

    def surround(self, row: Request, place: int, others: Sequence[Request]) -> None:
        try:
            usual = self._run([row] * self._size)[place]
            again = self._run([row] * self._size)[place]
        except RUN_FAILURES as error:
            raise Unsafe(f"the engine cannot run a batch of {self._size} rows: {error}") from None
        exact = not compare([usual], [again], self._trials.outputs, EXACT)
        beside = (place + 1) % self._size
        for name, make in _neighbours(self._trials, row, others):
            rows = [row if i == place else make() for i in range(self._size)]
            if not (results := self._attempt(name, rows)):
                continue
            cause = f"sharing a batch with {name} rows"
            self._require_same(Sample(row, usual), results[place], exact, cause)
            self.note_responses(usual, results)
            self._isolate(name, Sample(rows[beside], results[beside]), beside, exact)

    def _isolate(self, name: str, neighbour: Sample, place: int, exact: bool) -> None:
        """The odd row may be the one that changes, as when the batch's mean fills a gap."""
        # An engine's vector and scalar code, which different places get, differ on extreme values.
        moderate = all(_is_finite(x) and largest(x) < _MODERATE for x in neighbour.inputs)
        moderate &= all(map(_is_finite, neighbour.outputs))
        results = self._attempt(name, [neighbour.inputs] * self._size) if exact or moderate else []
        if not results:
            return
        self._require_same(neighbour, results[place], exact, f"for {name} rows, sharing a batch")
        rounding = HALF_ROUNDING if self._trials.in_half else ROUNDING
        for result in results if moderate else ():
            if problem := compare([neighbour.outputs], [result], self._trials.outputs, rounding):
                raise Unsafe(f"for {name} rows, the place in a batch changes {problem}")

    def _require_same(self, before: Sample, after: Request, exact: bool, cause: str) -> None:
        """`exact` tells whether the engine gives the very same results each time."""
        if not exact or self._trials.in_half:
            self._trials.compare([before], [after], cause)
        elif problem := compare([before.outputs], [after], self._trials.outputs, LAST_BITS):
            raise Unsafe(f"{cause} changes {problem}")

    def _attempt(self, name: str, rows: Sequence[Request]) -> list[list[Array]]:
        """Returns no results if the run fails, since such a request fails alone."""
        try:
            return self._run(rows)
        except Crash as crash:
            self._crashes += 1
            if crash.timed_out or self._crashes == _MOST_CRASHES:
                raise Untestable(f"{name} values could not be tried: {crash}") from None
        except RUN_FAILURES:
            pass
        return []

    def _run(self, rows: Sequence[Request]) -> list[list[Array]]:
        return self._trials.results(self._trials.merge(rows))


def _is_finite(array: Array) -> bool:
    return is_text(array.dtype) or bool(np.isfinite(array).all())

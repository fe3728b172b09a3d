"""Compares an accelerator's answers with the CPU's, before it may serve."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from asyncnnfw._engines.model import Runner
from asyncnnfw._engines.selection import log
from asyncnnfw._errors import Crash, InferenceError, InputError, ModelError, UnsupportedError
from asyncnnfw._models.blob import narrowest_type
from asyncnnfw._models.source import ModelSource, mapped
from asyncnnfw._options import Device
from asyncnnfw._tensors.dtypes import is_text
from asyncnnfw._tensors.info import TensorInfo
from asyncnnfw._trials.comparison import EXACT, FLOAT16, FLOAT32, INT8, Tolerance, compare
from asyncnnfw._trials.runner import RUN_FAILURES, Request, Sample, TrialRunner, Unsafe
from asyncnnfw._trials.samples import Samples

ACCEPT = "engine_options={'accept_mismatch': True} uses it all the same"

_LARGEST_PROBE = 32 << 20  # Bytes.

Run = Callable[[Request], Request]


@dataclass(frozen=True)
class Probe:
    """A request, and what a device answered when a model was compiled for it.

    A device that gives that answer again need not be compared with the CPU again. The values are
    made up, so that a compiled model holds none of its owner's examples.
    """

    inputs: Request
    outputs: Request
    compared: bool
    """Whether the device had to agree with the CPU then."""

    @classmethod
    def of(
        cls, runner: Runner, samples: Samples, requests: Sequence[Request], compared: bool
    ) -> Self | None:
        for request in requests[:1]:
            with suppress(*RUN_FAILURES):
                if inputs := samples.made_up_like(request):
                    outputs = runner.run(inputs)
                    arrays = [*inputs, *outputs]
                    small = sum(array.nbytes for array in arrays) <= _LARGEST_PROBE
                    if small and not any(is_text(array.dtype) for array in arrays):
                        return cls(inputs, outputs, compared)
        return None

    def holds(self, trials: TrialRunner, samples: Samples) -> bool:
        """Raises UnsupportedError if the compiled form does not load on this device."""
        if [array.dtype for array in self.inputs] != list(samples.dtypes):  # See float_io.
            return False
        try:
            got = trials.run(self.inputs)
        except (InferenceError, InputError):
            return False
        alike = all(a.dtype == b.dtype for a, b in zip(self.outputs, got, strict=True))
        return (
            self.compared and alike and not compare([self.outputs], [got], trials.outputs, FLOAT16)
        )


def tolerance_for(source: ModelSource, device_halves: bool) -> Tolerance:
    """Allows for the lower of the model's precision and the device's."""
    narrowest = "float32"
    if source.format == "ir":
        narrowest = "int8" if b'type="FakeQuantize"' in bytes(mapped(source.blob)) else narrowest
    else:
        try:
            narrowest = narrowest_type(source.blob, source.format)
        except (ModelError, UnsupportedError):  # Only the engine can read it.
            narrowest = "float16"
    if narrowest == "int8":
        return INT8
    return FLOAT16 if device_halves or narrowest == "float16" else FLOAT32


def compare_with_cpu(
    cpu: TrialRunner,
    trials: TrialRunner,
    samples: Samples,
    device: Device,
    tolerance: Tolerance,
    by_rows: bool,
) -> None:
    """Raises UnsupportedError if the device fails or is wrong, on requests that the CPU runs.

    With `by_rows` the requests are single rows, which are padded as the device would pad them.
    """
    if not (answers := cpu_answers(cpu, samples, by_rows)):
        log.info("%s is compared with the CPU only as requests come", device)
        return
    steady = _steady_outputs(_runner(cpu, by_rows), answers[0], trials.outputs)
    infos = [trials.outputs[i] for i in steady]
    expected: list[Request] = []
    got: list[Request] = []
    for answer in answers:
        if (result := _on_device(_runner(trials, by_rows), answer.inputs, device)) is not None:
            expected.append([answer.outputs[i] for i in steady])
            got.append([result[i] for i in steady])
    fault = compare(expected, got, infos, tolerance)
    # Made-up values may be far outside the range that a model of low precision was made for.
    # In int8 even a real request may be a close call, which rounding turns.
    if fault and (tolerance is INT8 or (tolerance is FLOAT16 and not samples.examples)):
        pairs = zip(expected, got, strict=True)
        wrong = sum(bool(compare([a], [b], infos, tolerance)) for a, b in pairs)
        fault = fault if wrong > len(answers) // 2 else None
    if fault:
        inputs = "the examples" if samples.examples else "made-up inputs"
        advice = "" if samples.examples else "give real requests with examples=[...], or "
        raise UnsupportedError(
            f"on {inputs}, {device} differs from the CPU by more than {tolerance.name} "
            f"explains: {fault}; {advice}use device='cpu'; {ACCEPT}"
        )


def cpu_answers(cpu: TrialRunner, samples: Samples, by_rows: bool) -> list[Sample]:
    """Runs a few of the examples, or else made-up requests. There may be none that the CPU runs."""
    with suppress(Unsafe):  # No request can be made up.
        for requests in samples.for_comparison(by_rows):
            answers = []
            for request in requests:
                with suppress(*RUN_FAILURES):
                    answers.append(Sample(request, _runner(cpu, by_rows)(request)))
            if answers:
                return answers
    return []


def _runner(trials: TrialRunner, by_rows: bool) -> Run:
    return (lambda row: trials.alone(row).outputs) if by_rows else trials.run


def _steady_outputs(run: Run, answer: Sample, infos: Sequence[TensorInfo]) -> list[int]:
    """Finds the outputs that the CPU gives again. The others hold random numbers."""
    pairs = enumerate(zip(answer.outputs, run(answer.inputs), strict=True))
    return [i for i, (a, b) in pairs if not compare([[a]], [[b]], [infos[i]], EXACT)]


def _on_device(run: Run, request: Request, device: Device) -> Request | None:
    """Returns None if the device refuses these values, as it would refuse a caller's."""
    try:
        return run(request)
    except InputError:
        return None
    except (InferenceError, Crash, Unsafe) as error:
        raise UnsupportedError(f"{device} fails on a request that the CPU runs: {error}") from None

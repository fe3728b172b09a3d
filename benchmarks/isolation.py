"""What a worker process costs, beside the same session in this process."""

import functools
from collections.abc import Iterator

from benchmarks.field import Field, Settings, field_for
from benchmarks.harness import Row, medians

CASES = [("resnet8_float", 128), ("ad01_float", 128)]
CASES += [(model, 1) for model in ("hello_world_float", "ad01_float", "resnet8_float")]


def measure(field: Field, callers: int) -> float:
    """Requests a second; or for a lone caller, the median microseconds that one takes."""
    load = field.load(field.ours, callers, field.settings.seconds)
    return load.requests_per_second if callers > 1 else load.p50 * 1e6


def isolation(settings: Settings) -> Iterator[Row]:
    """Isolation in a worker process"""
    for model, callers in CASES:
        if not settings.wants("isolation", model, callers):
            continue
        with (
            field_for(model, settings) as here,
            field_for(model, settings, isolation="process") as there,
        ):
            trials = {field: functools.partial(measure, field, callers) for field in (here, there)}
            thread, process = medians(trials, settings.rounds).values()
        unit = "/s" if callers > 1 else " µs"
        yield {
            "Workload": f"`{model}`",
            "Callers": str(callers),
            "Thread": f"{thread:,.0f}{unit}",
            "Process": f"{process:,.0f}{unit}",
            "Difference": f"{process / thread:.2f}x"
            if callers > 1
            else f"{process - thread:+.0f} µs",
        }

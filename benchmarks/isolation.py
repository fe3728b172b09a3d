"""What a worker process costs, beside the same session in this process."""

from collections.abc import Iterator

from benchmarks.field import Settings, field_for
from benchmarks.harness import Row
from benchmarks.workloads import BULK, MINILM, RESNET

CASES = [(model, n) for model in ("hello_world_float", "ad01_float") for n in (1, 128)]
CASES += [(model, n) for model in (MINILM, RESNET, BULK) for n in (1, 8)] + [(MINILM, 64)]


def isolation(settings: Settings) -> Iterator[Row]:
    """Requests a second in a worker process, which is the default, and in the caller's"""
    for model, callers in CASES:
        if not settings.wants("isolation", model, callers):
            continue
        with (
            field_for(model, settings, isolation="thread") as here,
            field_for(model, settings) as there,
        ):
            fields = {"thread": here, "default": there}
            best = here.race({name: f.rates({"": f.ours}, callers) for name, f in fields.items()})
        yield {
            "Workload": f"`{model}`",
            "Callers": str(callers),
            "Default": str(best["default"]),
            '`"thread"`': str(best["thread"]),
            "Ratio": f"{best['default'].rate / best['thread'].rate:.2f}x",
        }

"""Describes models in the JSON of the protocol's metadata and of Triton's extensions."""

from collections.abc import Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from asyncnnfw import Stats, TensorInfo
from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw.serve._codec.tensors import datatype_of, sizes_of
from asyncnnfw.serve._models import Model
from asyncnnfw.serve._repository import VERSION, Repository

# "model_repository" is left out, because it also promises to load and unload models.
EXTENSIONS = [
    "binary_tensor_data",
    "schedule_policy",
    "sequence",
    "sequence(string_id)",
    "model_configuration",
    "statistics",
]


def step_inputs(model: Model) -> list[TensorInfo]:
    """Returns the inputs that each step of a sequence gives, which is usually all of them."""
    state = model.sequences.state_inputs if model.sequences else ()
    return [tensor for tensor in model.inputs if tensor.name not in state]


def metadata(model: Model) -> dict[str, Any]:
    def describe(info: TensorInfo) -> dict[str, Any]:
        return {"name": info.name, "datatype": datatype_of(info.dtype), "shape": sizes_of(info)}

    tensors = {"inputs": [*map(describe, model.inputs)], "outputs": [*map(describe, model.outputs)]}
    return {"name": model.name, "versions": [VERSION], "platform": model.platform, **tensors}


def configuration(model: Model) -> dict[str, Any]:
    batch = _max_batch_size(model)
    state = model.sequences.state_inputs if model.sequences else ()

    def describe(tensor: TensorInfo) -> dict[str, Any]:
        datatype = datatype_of(tensor.dtype).replace("BYTES", "STRING")
        dims = sizes_of(tensor)[bool(batch) :]
        return {"name": tensor.name, "data_type": f"TYPE_{datatype}", "dims": dims}

    config: dict[str, Any] = {
        "name": model.name,
        "platform": model.platform,
        "backend": model.platform,
        "max_batch_size": batch,
        "input": [describe(each) | {"optional": each.name in state} for each in model.inputs],
        "output": list(map(describe, model.outputs)),
        "parameters": {key: {"string_value": text} for key, text in model.get_hashes().items()},
    }
    if model.sequences:
        idle = round(model.sequences.idle_seconds * 1e6)
        config["sequence_batching"] = {"max_sequence_idle_microseconds": idle}
    elif batch:
        config["dynamic_batching"] = {}
    return config


def _max_batch_size(model: Model) -> int:
    """Returns 0 unless every tensor has its rows on the first axis, as Triton requires."""
    if not (model.session and model.session.batching.enabled):
        return 0
    layout = served_model(model.session).layout
    axes = *layout.input_axes[: len(model.inputs)], *layout.output_axes[: len(model.outputs)]
    return model.session.batching.max_size if set(axes) == {0} else 0


def statistics(models: Iterable[Model]) -> dict[str, Any]:
    return {"model_stats": list(map(_statistics, models))}


class _Totals(NamedTuple):
    completed: int = 0
    batches: int = 0
    batch_seconds: float = 0
    request_seconds: float = 0


_last_totals: WeakKeyDictionary[Model, _Totals] = WeakKeyDictionary()


def _compute_seconds(model: Model, stats: Stats) -> float:
    """Estimates Triton's compute time, which gives each request the whole time of its batch.

    A session times only batches. Clients subtract totals, so each call adds just its own interval.
    """
    last = _last_totals.get(model, _Totals())
    sharing = (stats.completed - last.completed) / max(1, stats.batches - last.batches)
    added = (stats.compute_time.total - last.batch_seconds) * max(1, sharing)
    seconds = last.request_seconds + added
    _last_totals[model] = _Totals(stats.completed, stats.batches, stats.compute_time.total, seconds)
    return seconds


def _statistics(model: Model) -> dict[str, Any]:
    def duration(count: int, seconds: float = 0) -> dict[str, int]:
        return {"count": count, "ns": round(seconds * 1e9)}

    if model.session:
        stats = model.session.stats()
        done, failed = stats.completed, stats.failed + stats.cancelled + stats.rejected
        rows, runs = round(stats.batch_size.total), stats.batches
        queue, compute = stats.queue_time.total, _compute_seconds(model, stats)
    else:
        total = sum(model.http.statuses.values()) + sum(model.grpc.statuses.values())
        done = rows = runs = model.http.successes() + model.grpc.successes()
        failed = total - done
        queue, compute = 0, (model.http.seconds + model.grpc.seconds) * done / max(total, 1)
    return {
        "name": model.name,
        "version": VERSION,
        "last_inference": round(max(model.http.last, model.grpc.last) * 1000),
        "inference_count": rows,
        "execution_count": runs,
        "inference_stats": {
            "success": duration(done, queue + compute),
            "fail": duration(failed),
            "queue": duration(done, queue),
            "compute_input": duration(done),
            "compute_infer": duration(done, compute),
            "compute_output": duration(done),
            "cache_hit": duration(0),
            "cache_miss": duration(0),
        },
        "batch_stats": [],
    }


def index(repository: Repository, ready_only: bool = False) -> list[dict[str, str]]:
    states = {"": "READY", "loading": "LOADING"}
    return [
        {"name": name, "version": VERSION, "state": states.get(why, "UNAVAILABLE"), "reason": why}
        for name, ready, why in repository.index()
        if ready or not ready_only
    ]

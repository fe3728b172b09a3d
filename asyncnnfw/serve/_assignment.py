"""Checks that a model runs on the GPUs that Ray has assigned to its replica."""

from collections.abc import Mapping, Sequence

from asyncnnfw import UnsupportedError
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._options import Device

# Ray hides other GPUs with CUDA_VISIBLE_DEVICES and its like. Vulkan and OpenCL read none of them.
_ASSIGNABLE_ENGINES = ("python", "torch")
_ASSIGNABLE_PROVIDERS = ("CUDA", "MIGraphX")


def check_gpus(
    engine: str,
    devices: Sequence[str],
    engine_options: Mapping[str, object],
    assigned: Sequence[str],
    gpus_on_node: float,
) -> None:
    """Raises UnsupportedError if the engine might take another replica's GPU. It may block."""
    is_only_gpu = gpus_on_node == 1 and list(assigned) == ["0"]
    if not assigned or is_only_gpu or engine in _ASSIGNABLE_ENGINES:
        return
    for device in (device for device in map(Device.parse, devices) if device.kind == "gpu"):
        settings = engine_named(engine).settings(device, engine_options)
        if settings.get("provider") not in _ASSIGNABLE_PROVIDERS:
            raise UnsupportedError(
                f"Ray assigned GPU {', '.join(assigned)} to this replica, but {engine} "
                f"({settings.get('hardware', device)}) does not read that assignment, so every "
                "replica would take the first GPU; use ONNX Runtime's CUDA provider, or nodes "
                "that have one GPU, or leave num_gpus out to share the first on purpose"
            )

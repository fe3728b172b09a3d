"""For tests on WebGPU: a real GPU, or the software driver of .ci/vulkan."""

from asyncnnfw import UnsupportedError
from asyncnnfw._engines import gpus
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._options import Device
from support.needs import missing


def need_gpu(engine):
    try:
        engine_named(engine).settings(Device("gpu"), {"software_gpu": True})
    except UnsupportedError as error:
        missing(f"no GPU: {error}")
    hardware = gpus.webgpu_adapter(Device("gpu"), allow_software=True)
    if "llvmpipe" in hardware:
        missing('lavapipe may be too old for WebGPU; run eval "$(.ci/vulkan)"')

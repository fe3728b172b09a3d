"""For tests on a GPU: a real one, or the software driver of .ci/vulkan."""

from asyncnnfw import UnsupportedError
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._options import Device
from support.needs import missing


def need_gpu(engine, **options):
    try:
        settings = engine_named(engine).settings(Device("gpu"), {"software_gpu": True, **options})
    except UnsupportedError as error:
        missing(f"no GPU: {error}")
    if "llvmpipe" in settings["hardware"]:
        missing('lavapipe may be too old for WebGPU; run eval "$(.ci/vulkan)"')

"""Asks this machine's drivers which GPUs and NPUs it has, before an engine may pick one."""

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Callable
from ctypes import byref, c_int, c_uint32, c_void_p, create_string_buffer
from pathlib import Path

from asyncnnfw._errors import UnsupportedError
from asyncnnfw._options import Device

# Vulkan's kinds of device, in WebGPU's order of preference: discrete, integrated, virtual, other.
_HARDWARE = (2, 1, 3, 0)
_asking = threading.Lock()  # Two threads that start Vulkan at once can crash the driver.
_first_process = functools.cache(os.getpid)


def webgpu_adapter(device: Device, allow_software: bool) -> str:
    """Names the adapter that WebGPU will use, which would silently settle for a software one."""
    claim_drivers()
    with _asking:
        adapters = _vulkan_devices()
    hardware = [name for wanted in _HARDWARE for kind, name in adapters if kind == wanted]
    if not adapters:
        raise UnsupportedError("Vulkan finds no GPU; install libvulkan and the GPU's driver")
    if device.index:
        raise UnsupportedError(
            f"there is no {device} on WebGPU, which uses only the first GPU; to use another, "
            "hide the rest from this process's Vulkan loader"
        )
    if hardware:
        return hardware[0]
    if not allow_software:
        raise UnsupportedError(
            f"Vulkan finds no GPU, only {adapters[0][1]}, which runs on the CPU; "
            "engine_options={'software_gpu': True} accepts it"
        )
    return f"{adapters[0][1]}, in software"


def cuda_device(device: Device) -> str:
    return _numbered(_driver("libcuda.so.1"), "cu", device, "CUDA")


def hip_device(device: Device, library: Path) -> str:
    """`library` has been loaded already, and links to ROCm's."""
    return _numbered(_driver(str(library)), "hip", device, "ROCm")


def may_have_intel_gpu() -> bool:
    """Asks only the kernel, which under WSL does not tell the makers apart."""
    makers = Path("/sys/class/drm").glob("*/device/vendor")
    return Path("/dev/dxg").exists() or any(file.read_text() == "0x8086\n" for file in makers)


def _numbered(driver: Callable[..., int], prefix: str, device: Device, maker: str) -> str:
    claim_drivers()
    handle, name = c_int(), create_string_buffer(256)
    if driver(f"{prefix}Init", 0) or driver(f"{prefix}DeviceGet", byref(handle), device.index):
        raise UnsupportedError(f"{maker} finds no {device}")
    driver(f"{prefix}DeviceGetName", name, len(name), handle)
    return name.value.decode(errors="replace")


def claim_drivers() -> None:
    if _first_process() != os.getpid():
        raise UnsupportedError(
            "accelerators' drivers were started before this process was forked, and would hang "
            "here; look for them only after forking, or use the 'spawn' start method"
        )


def _driver(library: str) -> Callable[..., int]:
    try:
        loaded = ctypes.CDLL(library)
    except OSError as error:
        raise UnsupportedError(f"{error}; install it with the GPU's driver") from None
    return lambda function, *arguments: loaded[function](*arguments)


@functools.cache
def _vulkan_devices() -> tuple[tuple[int, str], ...]:
    vulkan, instance = _driver("libvulkan.so.1"), c_void_p()
    create_info = struct.pack("<I60x", 1)  # Its type, and every other field empty.
    if vulkan("vkCreateInstance", create_info, None, byref(instance)):
        return ()
    handles, count = (c_void_p * 64)(), c_uint32(64)
    failed = vulkan("vkEnumeratePhysicalDevices", instance, byref(count), handles) < 0
    found = []
    for handle in handles[: 0 if failed else count.value]:
        properties = create_string_buffer(1024)
        vulkan("vkGetPhysicalDeviceProperties", c_void_p(handle), properties)
        kind, name = struct.unpack_from("16xI256s", properties)
        found.append((kind, name.partition(b"\0")[0].decode(errors="replace")))
    vulkan("vkDestroyInstance", instance, None)
    return tuple(found)


def npu_drivers() -> list[str]:
    """Names the kernel's driver for each NPU, such as "intel_vpu" or "amdxdna"."""
    return [link.resolve().name for link in Path("/sys/class/accel").glob("*/device/driver")]


def has_hexagon() -> bool:
    """Qualcomm's NPU is its compute DSP, which has a driver of another kind."""
    return any(Path("/dev").glob("fastrpc-cdsp*"))

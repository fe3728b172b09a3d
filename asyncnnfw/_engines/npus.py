"""The NPUs that this machine's kernel offers."""

from pathlib import Path


def npu_drivers() -> list[str]:
    """The kernel's driver for each, such as "intel_vpu" or "amdxdna"."""
    return [link.resolve().name for link in Path("/sys/class/accel").glob("*/device/driver")]


def has_hexagon() -> bool:
    """Qualcomm's NPU is its compute DSP, which has a driver of another kind."""
    return any(Path("/dev").glob("fastrpc-cdsp*"))

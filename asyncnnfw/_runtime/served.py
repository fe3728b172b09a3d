"""A model that is being served: its running pool, and what was learned of it at open."""

from collections.abc import Mapping
from dataclasses import dataclass

from asyncnnfw._runtime.layout import BatchLayout
from asyncnnfw._runtime.pool import Pool
from asyncnnfw._runtime.stats import DeviceSetup
from asyncnnfw._tensors.inputs import InputReader


@dataclass(frozen=True)
class ServedModel:
    pool: Pool
    engine: str
    signatures: tuple[str, ...]
    reader: InputReader
    layout: BatchLayout
    state: Mapping[int, int]
    """The input that each output is carried to, by position."""
    devices: Mapping[str, DeviceSetup]
    capacity: int
    """How many requests in flight keep every worker busy."""

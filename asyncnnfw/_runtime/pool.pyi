from collections.abc import Mapping, Sequence

from asyncnnfw._engines.model import Runner
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._runtime.calls import Call
from asyncnnfw._runtime.counters import Counters
from asyncnnfw._runtime.layout import BatchLayout, DevicePolicy, Guard
from asyncnnfw._tensors.lists import TensorList
from asyncnnfw._tensors.requests import RequestReader

class Pool:
    successor: Pool | None
    model_name: str | None
    def __init__(
        self,
        reader: RequestReader,
        outputs: TensorList,
        layout: BatchLayout,
        devices: Mapping[str, tuple[DevicePolicy, Sequence[Runner], Guard | None]],
        *,
        max_queue: int,
        max_queue_bytes: int,
        reject: bool,
        cpus: int,
        folder: PrivateFolder | None,
    ) -> None: ...
    def inherited(self) -> bool: ...
    def check_process(self) -> None: ...
    def submit(self, inputs: object, timeout: float | None, priority: int, copy: bool) -> Call: ...
    def submit_untraced(
        self, inputs: object, timeout: float | None, priority: int, copy: bool
    ) -> Call: ...
    def close(self, drain: bool) -> None: ...
    def join(self) -> None: ...
    @property
    def max_queue_bytes(self) -> int: ...
    def counters(self) -> Counters: ...

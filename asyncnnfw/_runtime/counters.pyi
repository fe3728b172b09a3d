from collections.abc import Mapping

from asyncnnfw._runtime.stats import DeviceSetup, Stats

class Counters:
    def __add__(self, other: Counters) -> Counters: ...
    def snapshot(self, setups: Mapping[str, DeviceSetup]) -> Stats: ...

from collections.abc import Mapping

from asyncnnfw._engines.limits import TimeLimits
from asyncnnfw._engines.model import Model, Runner
from asyncnnfw._models.source import ModelSource

def guard_empty_axes(
    model: Model,
    engine: str,
    source: ModelSource,
    settings: Mapping[str, str],
    limits: TimeLimits,
    *,
    signature: str = "",
    threads: int = 1,
    float_io: bool = False,
) -> None: ...

class IsolatedModel(Model):
    def __init__(
        self,
        engine: str,
        source: ModelSource,
        settings: Mapping[str, str],
        limits: TimeLimits,
        *,
        signature: str = "",
        threads: int = 1,
        runners: int = 1,
        float_io: bool = False,
    ) -> None: ...

class IsolatedRunner(Runner):
    def __init__(self, model: IsolatedModel) -> None: ...

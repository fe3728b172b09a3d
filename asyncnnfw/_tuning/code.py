"""What `tune` does differently for a function or a PyTorch model."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from asyncnnfw._errors import Error
from asyncnnfw._python.selection import EXPORT_ENGINES
from asyncnnfw._session import open_session

Setup = dict[str, Any]


def gpus(engine: str) -> list[Setup]:
    if engine != "torch":
        return []
    import torch

    return [{"engine": engine, "device": f"gpu:{i}"} for i in range(torch.cuda.device_count())]


async def export_ahead(model: Any, places: Sequence[Setup]) -> float:
    """Returns the seconds that it took, which may be more than the whole budget."""
    start = time.monotonic()
    for place in [place for place in places if place["engine"] in EXPORT_ENGINES][:1]:
        with contextlib.suppress(Error):  # The trials will meet it again, and report it.
            alone: Setup = place | {"workers": 1}
            await (await open_session(model, **alone)).aclose()
    return time.monotonic() - start


def safe_splits(engine: str | None, splits: list[Setup]) -> list[Setup]:
    """More workers than the default may not be safe, and a function's threads are its own."""
    if engine == "python":
        return []
    if engine == "torch":
        return [split for split in splits if split["workers"] == 1]
    return splits

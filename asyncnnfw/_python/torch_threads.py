"""Gives a worker its own number of PyTorch's threads, and leaves the process's as it was."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from asyncnnfw._runtime.threads import in_thread, without_loop

T = TypeVar("T")

_setting_threads = threading.Lock()


def use_threads(count: int) -> None:
    """Sets PyTorch's threads for the calling thread alone.

    Its setter also changes what new threads start with, so another thread then puts that back.
    """
    with _setting_threads:
        usual = _on_new_thread(torch.get_num_threads)
        torch.set_num_threads(count)
        _on_new_thread(lambda: torch.set_num_threads(usual))


def usual_threads() -> int:
    with _setting_threads:
        return int(_on_new_thread(torch.get_num_threads))


def _on_new_thread(function: Callable[[], T]) -> T:
    return without_loop(in_thread(function))


os.register_at_fork(
    before=_setting_threads.acquire,
    after_in_parent=_setting_threads.release,
    after_in_child=_setting_threads.release,
)

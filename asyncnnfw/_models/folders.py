"""Temporary folders, for the files that an engine will read only by their paths."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path

_PREFIX = "asyncnnfw-private-"
_OPEN = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_SETTLED = 60  # Seconds. A newer folder may be one that its owner is about to lock.


class PrivateFolder:
    """It is removed with this object, by `remove`, or at exit. Making one can raise OSError.

    Its owner holds a lock on it. If the owner is killed, the next process to make a folder finds
    the lock free, and removes this one.
    """

    def __init__(self, parent: Path | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).absolute()
        lock = os.open(self.path, _OPEN)
        self._remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())
        with contextlib.suppress(OSError):  # NFS cannot lock a folder, for us or for the others.
            fcntl.flock(lock, fcntl.LOCK_EX)
        for other in self.path.parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError):
                _remove_if_abandoned(other)

    def remove(self) -> None:
        self._remove()

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.path.rglob("*") if path.is_file())


def _remove(folder: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's folder alone.
        shutil.rmtree(folder, ignore_errors=True)
    os.close(lock)


def _remove_if_abandoned(folder: Path) -> None:
    lock = os.open(folder, _OPEN)
    try:
        status = os.fstat(lock)
        if status.st_uid == os.geteuid() and status.st_mtime < time.time() - _SETTLED:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    finally:
        os.close(lock)

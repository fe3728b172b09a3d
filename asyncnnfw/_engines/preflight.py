"""Tries a model in a short-lived process first, so that an engine's crash becomes an error.

The other end, and the messages, are in csrc/preflight/main.cc.
"""

import contextlib
import importlib.resources
import selectors
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._graphs.source import ModelSource
from asyncnnfw._tensors.dtypes import Array

_SKIP = "engine_options={'preflight': False}"


class Crash(Exception):
    """The engine did not survive a step, or did not finish it."""

    def __init__(self, message: str, timed_out: bool) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Preflight:
    """Entering loads the model in the child, and raises ModelError if that kills the child.

    The child reports no other error: the caller meets those when it repeats the step itself.
    """

    def __init__(
        self,
        engine: str,
        source: ModelSource,
        settings: Mapping[str, str],
        *,
        signature: str = "",
        threads: int = 1,
        float_io: bool = False,
        accelerator: bool = False,
    ) -> None:
        self._engine = engine
        self._source = source
        # Compiling for a GPU or NPU can take minutes, and a large model's steps many seconds.
        self._patience = (15 + source.blob.size / 1e6) * (20 if accelerator else 1)
        program = importlib.resources.files("asyncnnfw") / "asyncnnfw-preflight"
        arguments = engine, source.blob.fileno(), source.format, source.path, signature, threads
        pairs = [part for pair in settings.items() for part in pair]
        self._command = [str(part) for part in (program, *arguments, int(float_io), *pairs)]

    def __enter__(self) -> Self:
        try:
            self._child = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=[self._source.blob.fileno()],
                start_new_session=True,  # Ctrl-C in the child would look like a crash.
            )
        except OSError as error:
            raise UnsupportedError(
                f"cannot start a process to try the model in: {error}; skip that with {_SKIP}"
            ) from error
        try:
            self._await_reply("loading")
        except BaseException as error:
            self.__exit__()
            if isinstance(error, Crash):
                raise ModelError(str(error)) from None
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()
        with contextlib.suppress(BrokenPipeError), self._child:
            pass

    def run(self, arrays: Sequence[Array]) -> None:
        """Takes arrays of the model's dtypes and ranks. Raises Crash."""
        assert self._child.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(b".")
            for array in arrays:
                self._child.stdin.write(np.array(array.shape, np.int64).tobytes())
                self._child.stdin.write(array.tobytes())
            self._child.stdin.flush()
        self._await_reply("running")

    def _await_reply(self, doing: str) -> None:
        assert self._child.stdout is not None
        with selectors.PollSelector() as selector:
            selector.register(self._child.stdout, selectors.EVENT_READ)
            timed_out = not selector.select(self._patience)
        if not timed_out and self._child.stdout.read(1):
            return
        self._child.kill()
        status = self._child.wait()
        what = f"{doing} {self._source.label} in a trial process"
        if timed_out:
            raise Crash(
                f"{self._engine} was still {what} after {self._patience:.0f} s; "
                f"if the file is sound and just slow, open it with {_SKIP}",
                timed_out,
            )
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise Crash(
            f"{self._engine} crashed ({cause}) while {what}; "
            "the file is corrupt, or this engine cannot run it",
            timed_out,
        )

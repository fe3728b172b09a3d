"""Runs a maker's tool, such as an exporter or a quantizer, in a Python of its own.

The tools hold the GIL for seconds, print, configure logging, keep gigabytes of memory, and can
crash on a damaged model. A process keeps all that from the caller's, and can be stopped at once.
"""

import importlib.util
import json
import os
import pickle
import pkgutil
import select
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from asyncnnfw._errors import ModelError, UnsupportedError, how_to_install
from asyncnnfw._models.folders import PrivateFolder
from asyncnnfw._runtime.jobs import Job

_CHECK_SECONDS = 0.05
_NO_NETWORK = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY")


def require_packages(names: Iterable[str], purpose: str, extra: str) -> None:
    """Looks for a tool's packages without importing them."""
    for name in names:
        if not importlib.util.find_spec(name):
            raise UnsupportedError(f"{purpose} needs {name}; {how_to_install(extra)}")


def run_in_child(tool: str, function: str, task: object, job: Job) -> None:
    """Calls "module:function" with the task and a `Watcher`. Raises ModelError with its reason.

    `tool` is what messages call it.
    """
    with ExitStack() as clean_up:
        clean_up.callback((scratch := PrivateFolder()).remove)
        with (scratch.path / "task").open("wb") as file:
            pickle.dump(task, file)
        environment = os.environ | dict.fromkeys(_NO_NETWORK, "1")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, map(str, sys.path)))
        environment["TMPDIR"] = str(scratch.path)
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, function, scratch.path / "task"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            process_group=0,  # Spares it the Ctrl-C that is meant for this process.
        )
        clean_up.enter_context(child)
        clean_up.callback(child.kill)
        _follow(tool, child, job)


def _follow(tool: str, child: "subprocess.Popen[bytes]", job: Job) -> None:
    assert child.stdout
    waiting = select.poll()
    waiting.register(child.stdout, select.POLLIN)
    while True:
        job.check()
        if waiting.poll(_CHECK_SECONDS * 1000):
            match json.loads(child.stdout.readline() or "null"):
                case ["step", description, done, total]:
                    job.step(description, done, total)
                case ["done"]:
                    return
                case ["refused", reason]:
                    raise ModelError(reason)
                case ["failed", reason]:
                    raise ModelError(f"the {tool} failed with {reason}")
                case _:
                    raise ModelError(f"the {tool} crashed, with status {child.wait()}")


def _end_with_parent() -> None:
    os.read(0, 1)  # Nothing is ever written, so this returns when the parent has gone.
    os._exit(1)


def _main(function: str, task: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    messages = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def send(*message: object) -> None:
        print(json.dumps(message), file=messages, flush=True)

    try:
        run = pkgutil.resolve_name(function)
        run(pickle.loads(Path(task).read_bytes()), lambda *step: send("step", *step))
    except ModelError as error:
        send("refused", str(error))
    except Exception as error:
        send("failed", f"{type(error).__name__}: {' '.join(str(error).split()):.500}")
    else:
        send("done")


if __name__ == "__main__":
    _main(*sys.argv[1:])

"""Runs a maker's tool in a Python of its own.

The tools hold the GIL for seconds, print, configure logging, and can crash on a damaged model.
A process keeps all that from the caller's, and can be stopped at once.
"""

import importlib
import importlib.util
import json
import os
import pickle
import select
import subprocess
import sys
import threading
from pathlib import Path

from asyncnnfw._compiling.quantizing.tasks import Task
from asyncnnfw._errors import ModelError, UnsupportedError
from asyncnnfw._runtime.jobs import Job

_PACKAGES = {"onnx": ("onnx", "onnxruntime"), "tflite": ("litert_quantizer",)}
_CHECK_SECONDS = 0.05


def require_tool(model_format: str) -> None:
    for name in _PACKAGES[model_format]:
        if not importlib.util.find_spec(name):
            raise UnsupportedError(
                f"quantizing this model needs {name}; install asyncnnfw with its 'quantize' extra: "
                "`pip install '.[quantize]'` in its source folder"
            )


def run_tool(task: Task, job: Job) -> None:
    """Raises ModelError with the tool's reason. The child keeps its own files beside the target."""
    folder = task.target.parent
    with (folder / "task").open("wb") as file:
        pickle.dump(task, file)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path))),
        "TMPDIR": str(folder),
        "ORT_DISABLE_TELEMETRY": "1",
    }
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, folder / "task"],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
        process_group=0,  # Spares it the Ctrl-C that is meant for this process.
    ) as child:
        try:
            _follow(child, job)
        finally:
            child.kill()


def _follow(child: "subprocess.Popen[bytes]", job: Job) -> None:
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
                case ["failed", reason]:
                    raise ModelError(reason)
                case _:
                    raise ModelError(f"the quantizer crashed, with status {child.wait()}")


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    messages = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def send(*message: object) -> None:
        print(json.dumps(message), file=messages, flush=True)

    try:
        task: Task = pickle.loads(Path(sys.argv[1]).read_bytes())
        tool = importlib.import_module(f"{__package__}.{task.format}_tool")
        tool.quantize(task, lambda *step: send("step", *step))
    except ModelError as error:
        send("failed", str(error))
    except Exception as error:
        send("failed", f"the quantizer failed with {type(error).__name__}: {error!s:.500}")
    else:
        send("done")


if __name__ == "__main__":
    _main()

"""A model that kills its engine on request, and a view of the worker processes."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from support import onnx_models
from support.onnx_models import node

DEADLY = np.full((1, 1), -123456.5, np.float32)


def fragile(model=None):
    """onnx_models.slow, or another with its x and y, except that DEADLY raises SIGFPE.

    ONNX Runtime then divides the smallest int64 by -1.
    """
    parsed = onnx.load_from_string(model or onnx_models.slow())
    last = next(step for step in parsed.graph.node if "y" in step.output)
    last.output[list(last.output).index("y")] = "result"
    constants = {"deadly": DEADLY[0], "least": [-(2**63)], "nought": [0], "minus": [-1]}
    parsed.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    parsed.graph.node.extend(
        [
            node("Equal", "x deadly", "hit"),
            node("Where", "hit least nought", "dividend"),
            node("Div", "dividend minus", "quotient"),
            node("Cast", "quotient", "nothing", to=TensorProto.FLOAT),
            node("Add", "result nothing", "y"),
        ]
    )
    return parsed.SerializeToString()


def worker_processes(parent=None):
    """The ids of the living worker processes that this process, or `parent`, has started."""
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, _, rest = stat.read_text().partition("(")[2].rpartition(")")
            state, its_parent = rest.split()[:2]
            mine = int(its_parent) == (parent or os.getpid())
            if mine and name.startswith("asyncnnfw-work") and state != "Z":
                found.add(int(stat.parent.name))
    return found


def megabytes():
    """The resident memory of this process and its worker processes."""
    files = [Path(f"/proc/{pid}/statm") for pid in ("self", *worker_processes())]
    pages = sum(int(file.read_text().split()[1]) for file in files)
    return pages * os.sysconf("SC_PAGESIZE") / 2**20

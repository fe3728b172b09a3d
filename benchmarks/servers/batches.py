"""LiteRT on a batch of any size, for the peers' servers, which have their own environment."""

import functools
import os

import numpy as np
from ai_edge_litert.interpreter import Interpreter


@functools.cache
def _interpreter(rows: int) -> tuple[Interpreter, np.ndarray, int, int]:
    interpreter = Interpreter(os.environ["MODEL"], num_threads=1)
    (given,), (taken,) = interpreter.get_input_details(), interpreter.get_output_details()
    batch = np.zeros([rows, *given["shape"][1:]], np.float32)
    interpreter.resize_tensor_input(given["index"], batch.shape)
    interpreter.allocate_tensors()
    return interpreter, batch, given["index"], taken["index"]


def run(rows: np.ndarray) -> np.ndarray:
    """A few sizes are kept ready, since resizing costs more than the filler does."""
    count = len(rows)
    interpreter, batch, given, taken = _interpreter(count if count < 4 else -(-count // 4) * 4)
    batch[:count] = rows
    interpreter.set_tensor(given, batch)
    interpreter.invoke()
    return interpreter.get_tensor(taken)[:count]

"""One of each public value.

`python stored_values.py FILE` pickles them with the installed version.
"""

import asyncio
import pickle
import sys
from pathlib import Path

import numpy as np

import asyncnnfw
from asyncnnfw import nnfw

DIGITS = Path(__file__).parents[2] / "examples" / "digits" / "digits.tflite"
PIXELS = np.linspace(0, 1, 64, dtype=np.float32)[None]


async def make():
    policy = asyncnnfw.BatchPolicy(max_size=8, pad=0)
    async with asyncnnfw.open_session(DIGITS, batching=policy, workers=1) as session:
        return {
            "outputs": await session.run(PIXELS),
            "own_outputs": asyncnnfw.Outputs({"a": np.arange(3), "b": np.ones(2)}),
            "tensor": asyncnnfw.Tensor("pixels", PIXELS),
            "info": session.inputs[0],
            "policy": policy,
            "batching": session.batching,
            "stats": session.stats(),
            "device": asyncnnfw.DeviceInfo("litert", "cpu", True, "XNNPACK"),
            "tuning": asyncnnfw.Tuning((asyncnnfw.Trial({"batching": policy}, 9, 1, 2, 4, None),)),
            "stage": asyncnnfw.Stage(abs, concurrency=2),
            "error": asyncnnfw.DeadlineError("late"),
            "train_info": nnfw.TrainInfo(batch_size=3),
            "enums": [
                list(kind)
                for kind in map(vars(nnfw).get, sorted(nnfw.__all__))
                if hasattr(kind, "__members__")
            ],
        }


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(asyncio.run(make())))

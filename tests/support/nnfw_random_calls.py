"""Makes random calls on nnfw sessions: `python -m support.nnfw_random_calls FIRST_SEED COUNT`.

Only asyncnnfw's own errors may come out, and every result that does must be right.
"""

import asyncio
import collections
import contextlib
import inspect
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np

import asyncnnfw
from asyncnnfw import nnfw
from support import onert_models
from support import tflite_models as models

# Each with what it computes, for those that no call can change.
MODELS = [
    (models.dense(4), lambda x: [models.dense_reference(x)]),
    (models.dense(4, 1, None), None),
    (models.fan_out(), lambda b, a: [b + a, b - a, b * a]),
    (models.gather(), lambda ids: [models.TABLE[ids]]),
    (models.two_signatures(), None),
    (models.two_signatures((None, 4)), None),
    (models.quantized((1, 2, 2, 4), np.uint8), None),
    (onert_models.count_up(), lambda n: [np.arange(n)]),
    (onert_models.custom(), None),
    (models.dense(4)[:300], None),
]
JUNK = [None, -1, 7, 2**70, "", "x\0", 1.5, b"", [], np.zeros(3)]
NEXT = {
    "INITIALIZED": ["load_circle_from_buffer", "load_model_from_path"],
    "MODEL_LOADED": [
        "prepare",
        "register_custom_operation",
        "train_set_traininfo",
        "train_prepare",
    ],
    "PREPARED": ["set_inputs", "run", "run_async", "infer"],
    "FINISHED": ["set_input", "run", "run_async", "infer"],
    "RUNNING": ["wait"],
    "PREPARED_FOR_TRAINING": ["train_set_input", "train_set_expected", "train_run"],
    "TRAINED": ["train_run", "train_set_output", "train_import_checkpoint"],
}
CALLS = sorted(
    name
    for name, member in inspect.getmembers(nnfw.Session, inspect.isfunction)
    if not name.startswith("_") and name != "aclose"
)


def twice(inputs, outputs, options):
    outputs[0][...] = 2 * inputs[0].reshape(-1)[:1]


def arguments(session, name, model, rng):
    """Mostly plausible values, chosen by each parameter's name."""
    pick = rng.choice

    def infos(side):
        with contextlib.suppress(asyncnnfw.Error):
            return getattr(session, f"get_{side}_tensorinfo")()
        return [asyncnnfw.TensorInfo(shape=(1, 4), dtype=np.float32)]

    def shape(info):
        sizes = [size or pick([1, 3]) for size in info.shape]
        if sizes and rng.random() < 0.25:
            sizes[pick([0, 0, -1, len(sizes) // 2])] = pick([0, 1, 2, 5, 64])
        return sizes

    def array(info):
        return np.full(shape(info), pick([1, 1, 2, 9, 10, -1])).astype(info.dtype)

    info = pick(infos("outputs" if "output" in name or "expected" in name else "inputs"))
    values = {
        "array": lambda: array(info),
        "backends": lambda: pick(
            ["cpu", "ruy", "ruy;cpu", "train", "cpu;train", "0=ruy", "0=cpu", "0=train"]
        ),
        "buffer": lambda: model,
        "count": lambda: 2,
        "dtype": lambda: pick(["float32", "uint8"]),
        "index": lambda: pick([0, 0, 0, 1, 2]),
        "info": lambda: (
            nnfw.TrainInfo(0.01, pick([1, 3]), pick([1, 2]), 1, pick([1, 2]), pick([-1, 0, 1]))
            if "train" in name
            else asyncnnfw.TensorInfo(shape=shape(info), dtype=info.dtype)
        ),
        "inputs_array": lambda: [array(each) for each in infos("inputs")],
        "kernel": lambda: twice,
        "key": lambda: (
            pick(["EXECUTOR", "EXECUTOR", "NUM_THREADS", "USE_SCHEDULER", "PROFILING_MODE"])
            if name in ("set_config", "get_config")
            else pick([0, 1, 2])
        ),
        "kind": lambda: "u8_asym",
        "layout": lambda: pick(["NCHW", "NHWC"]),
        "name": lambda: pick(["Twice", "Twice", "x", "y"]),
        "path": lambda: "model" if "load" in name else pick(["file", "file", "."]),
        "signature": lambda: pick(["add", "sub"]),
        "size": lambda: len(infos("inputs" if "input" in name else "outputs")),
        "target": lambda: "tvn-gen",
        "update_weights": lambda: pick([False, True]),
        "value": lambda: pick(["Dataflow", "Parallel", "1", "1"]),
    }
    parameters = inspect.signature(getattr(session, name)).parameters
    return {
        key: pick(JUNK)
        if rng.random() < 0.04 and key not in ("kernel", "update_weights")
        else values[key]()
        for key in parameters
        if key in values
    }


def check(session, reference):
    pairs = zip(session.inputs, session.get_inputs_tensorinfo(), strict=True)
    for index, expected in enumerate(reference(*(x.reshape(info.shape) for x, info in pairs))):
        np.testing.assert_allclose(session.get_output(index), expected, atol=1e-4)


async def sequence(seed, succeeded):
    rng = random.Random(seed)
    model, reference = MODELS[seed % len(MODELS)]
    Path("model").write_bytes(model)
    async with nnfw.Session(preflight=False) as session:
        for _ in range(120):
            name = rng.choice(NEXT[session.state.name] if rng.random() < 0.3 else CALLS)
            given = arguments(session, name, model, rng)
            with contextlib.suppress(asyncnnfw.Error):
                result = getattr(session, name)(**given)
                if inspect.iscoroutine(result):
                    await result
                succeeded[name] += 1
                if name == "quantize" or session.auto_compilation == "quantized":
                    reference = None  # From here on, values are rounded and may be clipped.
                if reference and name in ("run", "wait", "infer", "run_with_auto_compilation"):
                    check(session, reference)


async def main(first, count):
    succeeded = collections.Counter()
    for seed in range(first, first + count):
        print("seed", seed, file=sys.stderr, flush=True)
        await sequence(seed, succeeded)
    print(*sorted(succeeded))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        asyncio.run(main(int(sys.argv[1]), int(sys.argv[2])))

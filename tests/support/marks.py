"""Traffic in which each caller's rows carry its own mark, for the contract suite and the soak."""

import asyncio
import collections
import random

import numpy as np

import asyncnnfw
from support import onnx_models, tflite_models
from support.onnx_models import node

WIDTH, LONGEST, LAYERS = 128, 8, 4
# Each layer turns a row by one place, so a row of one value comes out as it went in.
_TURN = np.roll(np.eye(WIDTH, dtype=np.float32), 1, 0)
_PLACES = np.zeros((1, LONGEST, WIDTH), np.float32)


def _onnx():
    nodes = [
        node("Shape", "x", "length", start=1, end=2),
        node("Slice", "places zero length one", "own_places"),
        node("Add", "x own_places", "v0"),
        *(node("MatMul", f"v{i} turn", f"v{i + 1}") for i in range(LAYERS)),
        node("Sub", "pick one", "place"),
        node("Gather", "table place", "chosen"),
        node("Add", f"v{LAYERS} chosen", "y"),
    ]
    shape = ["n", "t", WIDTH]
    inputs = {"x": shape, "pick": (np.int64, ["n", 1])}
    constants = {"places": _PLACES, "turn": _TURN, "table": _PLACES[0], "zero": [0], "one": [1]}
    return onnx_models.build(nodes, inputs, {"y": shape}, constants)


def _tflite():
    graph, shape = tflite_models.Graph(), (None, None, WIDTH)
    x, pick = graph.input("x", shape), graph.input("pick", (None, 1), np.int32)
    for _ in range(LAYERS):
        operands = [x, graph.constant(_TURN.copy())]
        graph.op("BATCH_MATMUL", operands, [x := graph.tensor(shape)], "BatchMatMulOptions")
    place, chosen = graph.tensor((None, 1), np.int32), graph.tensor((None, 1, WIDTH))
    graph.op("SUB", [pick, graph.constant(np.int32([1]))], [place], "SubOptions")
    graph.op("GATHER", [graph.constant(_PLACES[0]), place], [chosen], "GatherOptions")
    graph.op("ADD", [x, chosen], [graph.output("y", shape)], "AddOptions")
    return tflite_models.build(graph)


class Marked:
    """y = x, for x (n, t, WIDTH). A request fails if its `pick` is not from 1 to LONGEST.

    As ONNX, it also fails inside the engine if it is longer than LONGEST.
    """

    def __init__(self, format):
        self.is_onnx = format == "onnx"
        self.model = _onnx() if self.is_onnx else _tflite()

    def request(self, mark, source):
        """Returns the inputs, and whether they are valid."""
        rows, length, pick = source.choice([1, 1, 1, 2, 16]), source.choice([1, 3, LONGEST]), 1
        if (luck := source.random()) < 0.05:
            pick = source.choice([LONGEST + 1, 1000, -LONGEST])
        elif luck < 0.1 and self.is_onnx:
            length = LONGEST + source.randint(1, 50)
        x = np.full((rows, length, WIDTH), mark, np.float32)
        return [x, np.full((rows, 1), pick)], pick == 1 and length <= LONGEST


class MarkedDense:
    """For an engine that runs only the shapes that a file stores, and has no Gather."""

    def __init__(self):
        graph = tflite_models.Graph()
        operands = [
            graph.input("x", (4, WIDTH)),
            graph.constant(_TURN),
            graph.constant(_PLACES[0, 0]),
        ]
        graph.op(
            "FULLY_CONNECTED", operands, [graph.output("y", (4, WIDTH))], "FullyConnectedOptions"
        )
        self.model = tflite_models.build(graph)

    def request(self, mark, source):
        width = WIDTH + (source.random() < 0.1)
        return [np.full((source.choice([1, 1, 2, 16]), width), mark, np.float32)], width == WIDTH


async def send(session, inputs, is_valid, source, patience=0.003):
    """Sends a request, and may give it up. Returns how it ended, and raises if that is wrong."""
    luck, wait = source.random(), source.uniform(0, patience)
    try:
        async with asyncio.timeout(wait if luck < 0.1 else None):
            (y,) = await session.run(inputs, timeout=wait if luck > 0.9 else None)
    except asyncnnfw.DeadlineError:
        return "expired"
    except TimeoutError:
        return "cancelled"
    except (asyncnnfw.InferenceError, asyncnnfw.InputError):
        if is_valid:
            raise
        return "failed"
    assert is_valid, "a request that must fail got an answer"
    np.testing.assert_allclose(y, inputs[0], rtol=1e-6, strict=True)
    return "completed"


async def mix(session, marked, callers=8, requests=60):
    """Returns how many requests ended in each way."""
    ends = collections.Counter()

    async def caller(mark):
        source = random.Random(mark)
        for _ in range(requests):
            ends[await send(session, *marked.request(mark, source), source)] += 1

    await asyncio.gather(*map(caller, range(1, callers + 1)))
    return ends

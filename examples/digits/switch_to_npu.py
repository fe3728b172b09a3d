"""Serve a float model, quantize it on real requests, compile that for the NPU, and switch to it.

Callers go on throughout, and none loses a request. It needs the `onnx` and `quantize` extras, and
onnxruntime-qnn or another NPU's provider. With no NPU, --simulator takes Qualcomm's simulator.
"""

import argparse
import asyncio
import itertools
import sys
import tempfile
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import asyncnnfw

HERE = Path(__file__).parent
MODEL = HERE / "digits.onnx"
CALLERS = 16
EXAMPLES = 200
LARGEST_ERROR = 0.05


class Service:
    """Classifies with whichever session is current, and remembers the latest requests."""

    def __init__(self, session: asyncnnfw.Session) -> None:
        self.session = session
        self.recent: deque[NDArray[np.float32]] = deque(maxlen=EXAMPLES)

    async def classify(self, image: NDArray[np.float32]) -> int:
        (probabilities,) = await self.session.run(image[None])
        self.recent.append(image[None])
        return int(probabilities.argmax())

    async def switch_to(self, session: asyncnnfw.Session) -> None:
        """`reload` would do if the device stayed the same."""
        old, self.session = self.session, session
        await old.aclose()  # It finishes the requests that it has accepted.


async def move_to_npu(service: Service, npu: dict[str, Any], folder: Path) -> None:
    examples = list(service.recent)
    report = await asyncnnfw.quantize(MODEL, folder / "int8.onnx", examples=examples)
    print(f"quantized on {len(examples)} requests, with an error of {report.error:.1%}")
    if report.error > LARGEST_ERROR:
        raise asyncnnfw.ModelError("the quantized model is too far from the original")

    compiled = await asyncnnfw.compile_model(
        folder / "int8.onnx", folder / "npu.onnx", examples=examples, **npu
    )
    print(f"compiled for batches of {', '.join(map(str, compiled.batch_sizes))}")
    await service.switch_to(await asyncnnfw.open_session(compiled.path, **npu))


async def main(simulator: bool) -> None:
    with np.load(HERE / "held_out.npz") as file:
        images, labels = file["images"], file["labels"]
    npu = {"device": "npu", "engine_options": {"software_npu": True} if simulator else {}}
    service = Service(on_cpu := await asyncnnfw.open_session(MODEL))
    turns = itertools.cycle(range(len(images)))
    right: list[bool] = []  # For each request that was answered.
    sent = 0
    stopping = False

    async def caller() -> None:
        nonlocal sent
        while not stopping:
            i, sent = next(turns), sent + 1
            right.append(await service.classify(images[i]) == labels[i])
            await asyncio.sleep(0.002)

    async def accuracy() -> float:
        """Over the next so many answers."""
        start = len(right)
        while len(right) < start + len(images):
            await asyncio.sleep(0.01)
        return float(np.mean(right[start:]))

    try:
        async with asyncio.TaskGroup() as callers:
            for _ in range(CALLERS):
                callers.create_task(caller())
            print(f"accuracy in float, on the CPU: {await accuracy():.1%}")
            with tempfile.TemporaryDirectory() as folder:
                await move_to_npu(service, npu, Path(folder))
            print(f"accuracy in int8, on the NPU:  {await accuracy():.1%}")
            stopping = True
    finally:
        await service.session.aclose()
    print(f"requests sent:       {sent}")
    print(f"answered by the CPU: {on_cpu.stats().completed}")
    print(f"answered by the NPU: {service.session.stats().completed}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulator", action="store_true", help="accept a simulator as the NPU")
    try:
        asyncio.run(main(parser.parse_args().simulator))
    except* asyncnnfw.Error as errors:
        sys.exit(str(errors.exceptions[0]))

"""Teach the demo model to read mirrored digits, while it goes on serving.

Trains with onert, stops halfway, resumes from a checkpoint, exports circle, and swaps that in.
"""

import asyncio
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import asyncnnfw
from asyncnnfw import nnfw

HERE = Path(__file__).parent
MODEL = HERE / "digits.tflite"
BATCH = 20

Images = NDArray[np.float32]
Labels = NDArray[np.int64]


async def train(session: nnfw.Session, images: Images, labels: Labels, epochs: int) -> None:
    targets = np.eye(10, dtype=np.float32)[labels]
    for _ in range(epochs):
        for start in range(0, len(images), BATCH):
            session.train_set_input(0, images[start : start + BATCH])
            session.train_set_expected(0, targets[start : start + BATCH])
            await session.train_run()


async def prepare(session: nnfw.Session) -> None:
    session.train_set_traininfo(
        nnfw.TrainInfo(0.003, BATCH, loss="categorical_crossentropy", optimizer="adam")
    )
    await session.train_prepare()


async def fine_tune(images: Images, labels: Labels, folder: Path) -> Path:
    async with nnfw.Session(MODEL) as session:
        await prepare(session)
        await train(session, images, labels, epochs=10)
        await session.train_export_checkpoint(folder / "halfway.ckpt")
        print(f"loss at the checkpoint: {session.train_get_loss(0):.3f}")

    async with nnfw.Session(MODEL) as session:
        await prepare(session)
        await session.train_import_checkpoint(folder / "halfway.ckpt")
        await train(session, images, labels, epochs=10)
        print(f"loss after resuming:    {session.train_get_loss(0):.3f}")
        await session.train_export_circle(folder / "mirrored.circle")
    return folder / "mirrored.circle"


async def accuracy(server: asyncnnfw.Session, images: Images, labels: Labels) -> float:
    results = await asyncio.gather(*(server.run(image[None]) for image in images))
    return float(np.mean([outputs[0].argmax() for outputs in results] == labels))


async def main() -> None:
    with np.load(HERE / "held_out.npz") as data:
        images = data["images"].reshape(-1, 8, 8)[:, :, ::-1].reshape(-1, 64)
        labels = data["labels"]
    lessons, exam = (images[:240], labels[:240]), (images[240:], labels[240:])

    async with asyncnnfw.open_session(MODEL) as server:
        print(f"accuracy before:        {await accuracy(server, *exam):.1%}")
        with tempfile.TemporaryDirectory() as folder:
            training = asyncio.create_task(fine_tune(*lessons, Path(folder)))
            served = 0
            while not training.done():
                await server.run(images[:1])
                served += 1
            print(f"served while training:  {served}")
            await server.reload(await training)
        print(f"accuracy after:         {await accuracy(server, *exam):.1%} on {server.engine}")


if __name__ == "__main__":
    asyncio.run(main())

"""Classify handwritten digits from many concurrent callers, one image to a request."""

import asyncio
import time
from pathlib import Path

import numpy as np

import asyncnnfw

HERE = Path(__file__).parent
CALLERS = 128


async def main() -> None:
    with np.load(HERE / "held_out.npz") as file:
        images, labels = file["images"], file["labels"]

    async with asyncnnfw.open_session(HERE / "digits.tflite") as session:

        async def caller() -> list[int]:
            return [(await session.run(image[None]))[0].argmax() for image in images]

        start = time.perf_counter()
        answers = await asyncio.gather(*(caller() for _ in range(CALLERS)))
        seconds = time.perf_counter() - start
        stats = session.stats()

    print(f"{CALLERS} callers each classified {len(images)} held-out digits on {session.engine}")
    print(f"accuracy:        {(np.array(answers) == labels).mean():.1%}")
    print(f"requests/s:      {stats.completed / seconds:,.0f}")
    print(f"mean batch size: {stats.mean_batch_size:.1f}")


if __name__ == "__main__":
    asyncio.run(main())

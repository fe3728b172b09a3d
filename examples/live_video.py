"""Find a face in live video and name the scene, with two models at once. From the source folder:

    pip install . av pillow
    python examples/live_video.py blazeface.tflite mobilenet.tflite labels.txt video.mp4

The models are MediaPipe's short-range BlazeFace and an image classifier that takes RGB bytes. The
video is played at its own pace, as a camera would give it. If the models cannot keep up, frames are
dropped, so that what is shown stays current. It ends with the table of stages.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

import asyncnnfw
from asyncnnfw import Branches, Stage

# The centre of each box that BlazeFace scores: two for each cell of a fine grid, six of a coarse.
ANCHORS = np.array(
    [
        ((x + 0.5) / cells, (y + 0.5) / cells)
        for cells, boxes in ((16, 2), (8, 6))
        for y in range(cells)
        for x in range(cells)
        for _ in range(boxes)
    ]
)


class Shot(NamedTuple):
    seconds: float  # Into the video.
    came: float


def decode(path: str) -> Iterator[tuple[float, av.VideoFrame]]:
    """Gives each frame with its time in the video."""
    with av.open(path) as file:
        if not file.streams.video:
            raise OSError(f"{path} has no video")
        rate = file.streams.video[0].guessed_rate or 30
        for number, frame in enumerate(file.decode(video=0)):
            yield float(number / rate), frame


async def camera(path: str, speed: float) -> AsyncIterator[tuple[Shot, av.VideoFrame]]:
    """Plays a file as a camera would. A pipeline of its own decodes it on a thread."""
    start = time.monotonic()
    async with asyncnnfw.pipeline([path], decode) as frames:
        async for seconds, frame in frames:
            await asyncio.sleep(start + seconds / speed - time.monotonic())
            yield Shot(seconds, time.monotonic()), frame


def picture(frame: av.VideoFrame) -> Image.Image:
    return frame.to_image()


async def best_face(outputs: asyncnnfw.Outputs) -> str:
    boxes, scores = outputs[0][0], outputs[1][0, :, 0]
    best = scores.argmax()
    x, y = ANCHORS[best] + boxes[best, :2] / 128
    return f"a face at ({x:.2f}, {y:.2f})" if scores[best] > 0 else "no face"


async def main(args: argparse.Namespace) -> None:
    labels = args.labels.read_text("utf-8-sig").splitlines()

    def for_detector(image: Image.Image) -> np.ndarray:
        return np.asarray(image.resize((128, 128)), np.float32)[None] / 127.5 - 1

    def for_classifier(image: Image.Image) -> np.ndarray:
        _, height, width, _ = classifier.inputs[0].shape
        return np.asarray(image.resize((width, height)))[None]

    async def label(outputs: asyncnnfw.Outputs) -> str:
        return labels[outputs[0].argmax()]

    async with (
        asyncnnfw.open_session(args.detector) as detector,
        asyncnnfw.open_session(args.classifier) as classifier,
    ):
        both = Branches(
            face=[for_detector, Stage(detector, name="detector"), best_face],
            scene=[for_classifier, Stage(classifier, name="classifier"), label],
        )
        async with asyncnnfw.pipeline(
            camera(args.video, args.speed),
            Stage(picture, carry=True),
            Stage(both, carry=True),
            overflow="drop_oldest",
        ) as results:
            async for shot, seen in results:
                age = 1000 * (time.monotonic() - shot.came)
                print(f"{shot.seconds:.2f} s, {age:.0f} ms old: {seen['face']}; {seen['scene']}")
    print(results.stats())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Find a face in a video, and name its scene.")
    parser.add_argument("detector", help="face_detection_short_range.tflite")
    parser.add_argument("classifier", help="such as a quantized MobileNet")
    parser.add_argument("labels", type=Path, help="a text file with one class name a line")
    parser.add_argument("video")
    parser.add_argument("--speed", type=float, default=1, help="how many times as fast to play it")
    try:
        asyncio.run(main(parser.parse_args()))
    except (asyncnnfw.Error, av.FFmpegError, OSError) as error:
        sys.exit(str(error))

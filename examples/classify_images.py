"""Classify image files in a pipeline that decodes, infers and names. From the source folder:

    pip install . pillow
    python examples/classify_images.py mobilenet.tflite --labels labels.txt *.jpg

It takes any classifier with one RGB or grey input of a fixed size, channels last or first.
"""

import argparse
import asyncio
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import asyncnnfw


def decode(path: str, info: asyncnnfw.TensorInfo, low: float, high: float) -> np.ndarray:
    channels_last = info.shape[3] in (1, 3)
    height, width, channels = info.shape[1:] if channels_last else (*info.shape[2:], info.shape[1])
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGB" if channels == 3 else "L").resize((width, height))
    pixels = np.asarray(image, np.float32).reshape(1, height, width, channels)
    if info.dtype.kind == "f":
        pixels = low + pixels * (high - low) / 255
    elif info.dtype == np.int8:  # A quantized input spreads the 256 levels over its own range.
        pixels -= 128
    return (pixels if channels_last else pixels.transpose(0, 3, 1, 2)).astype(info.dtype)


async def main(args: argparse.Namespace) -> bool:
    labels = dict(enumerate(args.labels.read_text("utf-8-sig").splitlines())) if args.labels else {}
    all_read = True
    async with asyncnnfw.open_session(args.model) as session:
        image, scores = session.inputs[0], session.outputs[0]
        if len(session.inputs) != 1 or image.rank != 4 or None in image.shape[1:]:
            raise asyncnnfw.ModelError(f"expected one image of a fixed size, got {session.inputs}")

        def prepare(path: str) -> np.ndarray:
            return decode(path, image, *args.range)

        async def describe(outputs: asyncnnfw.Outputs) -> str:  # Too quick to be worth a thread.
            values = scores.dequantize(outputs[0]) if scores.is_quantized else outputs[0]
            best = int(values.argmax())
            return f"{labels.get(best, f'class {best}')} ({values.max():.2f})"

        stages = asyncnnfw.Stage(prepare, concurrency=2), session, describe
        async with asyncnnfw.pipeline(args.images, *stages, return_exceptions=True) as results:
            for path in args.images:
                result = await anext(results)
                failed = isinstance(result, Exception)
                all_read &= not failed
                print(f"{path}: {result}", file=sys.stderr if failed else sys.stdout)
    return all_read


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Classify image files.")
    parser.add_argument("model")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--labels", type=Path, help="a text file with one class name a line")
    parser.add_argument(
        "--range",
        nargs=2,
        type=float,
        default=(0, 255),
        metavar=("BLACK", "WHITE"),
        help="the pixel values that a float model was trained on (0 255)",
    )
    try:
        sys.exit(0 if asyncio.run(main(parser.parse_intermixed_args())) else 1)
    except (asyncnnfw.Error, OSError, UnicodeError) as error:
        sys.exit(str(error))

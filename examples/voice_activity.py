"""Find the speech in many audio files at once, with Silero VAD. From the source folder:

    pip install '.[onnx]' soundfile soxr
    python examples/voice_activity.py silero_vad.onnx *.wav

Each file is a sequence with its own state, and steps of different files share batches.
"""

import argparse
import asyncio
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile
import soxr

import asyncnnfw

RATE, CONTEXT, STEP = 16000, 64, 512  # Each step sees the last 64 samples again.
FILES_AT_ONCE = 64


def open_silero(model: str) -> asyncnnfw.SessionOpener:
    # The rate cannot be made up, so the session needs one request to verify batching with.
    example = {"input": np.zeros((1, CONTEXT + STEP)), "state": np.zeros((2, 1, 128)), "sr": RATE}
    return asyncnnfw.open_session(model, state={"stateN": "state"}, examples=[example])


def read_audio(path: str) -> np.ndarray:
    with Path(path).open("rb") as file:  # For a plain error if it is missing.
        samples, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(axis=1), rate, RATE)


def steps(samples: np.ndarray) -> Iterator[dict[str, object]]:
    padded = np.pad(samples, (CONTEXT, -len(samples) % STEP))
    for start in range(0, len(samples), STEP):
        yield {"input": padded[None, start : start + CONTEXT + STEP], "sr": RATE}


def spans(speaking: list[bool]) -> Iterator[str]:
    start = 0.0
    for speech, run in itertools.groupby(speaking):
        end = start + len(list(run)) * STEP / RATE
        if speech:
            yield f"{start:.2f}-{end:.2f} s"
        start = end


async def main(model: str, paths: list[str], threshold: float) -> bool:
    async def detect(path: str) -> str:
        samples = await asyncio.to_thread(read_audio, path)
        async with session.sequence() as sequence, sequence.stream(steps(samples)) as results:
            speaking = [outputs["output"].item() > threshold async for outputs in results]
        return ", ".join(spans(speaking)) or "no speech"

    all_read = True
    async with open_silero(model) as session:
        stage = asyncnnfw.Stage(detect, concurrency=FILES_AT_ONCE)
        async with asyncnnfw.pipeline(paths, stage, return_exceptions=True) as results:
            for path in paths:
                result = await anext(results)
                if isinstance(result, Exception):
                    all_read = False
                    print(f"{path}: {result}", file=sys.stderr)
                else:
                    print(f"{path}: {result}")
    return all_read


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Find the speech in audio files.")
    parser.add_argument("model", help="silero_vad.onnx, version 5 or later")
    parser.add_argument("files", nargs="+", help="WAV files, of any rate and number of channels")
    parser.add_argument("--threshold", type=float, default=0.5, help="the least speech probability")
    args = parser.parse_args()
    try:
        sys.exit(0 if asyncio.run(main(args.model, args.files, args.threshold)) else 1)
    except asyncnnfw.Error as error:
        sys.exit(str(error))

"""A voice assistant that talks with several callers at once. From the source folder:

    pip install '.[generate,torch]' piper-tts soundfile soxr
    python examples/voice_assistant.py silero_vad.onnx alice.wav bob.wav --replies replies

Each recording stands for a caller's microphone, and is heard at its own pace. Silero finds the
speech, Whisper writes it down, a language model answers, and Piper speaks the answer. The callers
share those four models, and each has one pipeline. Speaking over a reply cancels it.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import re
import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import transformers
from huggingface_hub import hf_hub_download
from piper.phoneme_ids import phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer
from voice_activity import CONTEXT, RATE, STEP, open_silero, read_audio

import asyncnnfw
from asyncnnfw import Stage

GENERATOR = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

SYSTEM = {"role": "system", "content": "You are a helpful assistant on the telephone."}
REMEMBERED = 8  # Messages.
PAUSE = 20  # So many quiet chunks, 0.64 s, end an utterance.
LONGEST = 30 * RATE  # Whisper hears so many samples at a time.


@dataclass
class Turn:
    """An utterance and the reply to it. It is carried through the stages beside their data."""

    heard: str = ""
    spoken: str = ""
    interrupted: bool = False


@dataclass
class Assistant:
    silero: asyncnnfw.Session
    whisper: asyncnnfw.Session
    generator: asyncnnfw.Generator
    piper: asyncnnfw.Session
    voice: "Voice"

    async def converse(
        self,
        caller: str,
        microphone: AsyncIterable[np.ndarray],
        play: Callable[[np.ndarray], Awaitable[None]],
    ) -> list[Turn]:
        """Answers until the microphone, which gives chunks of STEP samples, has ended."""
        turns: list[Turn] = []

        async def answer(item):
            turn, outputs = item
            turn.heard = outputs[0].item().strip()
            turns.append(turn)
            if turn.interrupted or not turn.heard:
                return
            print(f"{caller}: {turn.heard}")
            async with self.generator.stream(
                chat(turns), max_tokens=96, cache_key=caller
            ) as tokens:
                async for token in tokens:
                    if turn.interrupted:
                        break  # Leaving the block stops the model.
                    yield turn, token.text
            yield turn, "\n"

        async def phonemes(item):  # On the loop, since eSpeak must not run on two threads at once.
            turn, sentence = item
            if not turn.interrupted:
                yield item, self.voice.request(sentence)

        async with (
            self.silero.sequence() as listening,
            asyncnnfw.pipeline(
                with_context(microphone),
                Stage(listening, carry=True, name="silero"),
                Stage(utterances, whole=True),
                Stage(self.whisper, carry=True, name="whisper"),
                answer,
                Stage(sentences, whole=True),
                phonemes,
                Stage(self.piper, carry=True, name="piper", concurrency=1),
            ) as replies,
        ):
            async for (turn, sentence), outputs in replies:
                if not turn.interrupted:
                    print(f"assistant to {caller}: {sentence}")
                    turn.spoken += f" {sentence}"
                sound, block = outputs[0].ravel(), self.voice.rate // 10
                for start in range(0, len(sound), block):
                    if not turn.interrupted:
                        await play(sound[start : start + block])
        return turns


async def with_context(microphone):
    """Pairs each chunk with Silero's request, which has the end of the chunk before it too."""
    window = np.zeros(CONTEXT, np.float32)
    async for chunk in microphone:
        window = np.concatenate([window[-CONTEXT:], chunk])
        yield chunk, {"input": window[None], "sr": RATE}


async def utterances(chunks):
    """Gathers chunks from the start of speech to a pause. New speech interrupts the last turn."""

    def padded():
        return np.pad(np.concatenate(speech), (0, LONGEST - len(speech) * STEP))[None]

    turn, speech, quiet = Turn(), [], 0
    before = collections.deque(maxlen=6)  # A word begins a little before Silero is sure of it.
    async for chunk, outputs in chunks:
        quiet = 0 if outputs["output"].item() > 0.5 else quiet + 1
        if not speech and not quiet:
            turn.interrupted = True
            turn, speech = Turn(), [*before]
            before.clear()
        (speech if speech or not quiet else before).append(chunk)
        if speech and (quiet == PAUSE or len(speech) == LONGEST // STEP):
            yield turn, padded()
            speech = []
    if speech:
        yield turn, padded()


def chat(turns: list[Turn]) -> list[dict[str, str]]:
    """The conversation as the caller has heard it."""
    said = (pair for turn in turns for pair in (("user", turn.heard), ("assistant", turn.spoken)))
    messages = [{"role": role, "content": text.strip()} for role, text in said if text]
    return [SYSTEM, *messages[-REMEMBERED:]]


async def sentences(pieces):
    """Gathers text into sentences, so that the first is spoken while the rest is being written."""
    text = ""
    async for turn, piece in pieces:
        *complete, text = re.split(r"(?<=[.!?])\s|\n", text + piece)
        for sentence in complete:
            if re.search(r"\w", sentence):
                yield turn, sentence.strip()


class Voice:
    """Turns text into requests for a Piper model."""

    def __init__(self) -> None:
        self.model = hf_hub_download(*VOICE)
        self.config = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())
        self.rate = self.config["audio"]["sample_rate"]
        self.espeak = EspeakPhonemizer()

    def request(self, text: str) -> dict[str, object]:
        parts = self.espeak.phonemize(self.config["espeak"]["voice"], text)
        ids = phonemes_to_ids([p for part in parts for p in part], self.config["phoneme_id_map"])
        scales = [self.config["inference"][k] for k in ("noise_scale", "length_scale", "noise_w")]
        return {"input": np.array([ids]), "input_lengths": [len(ids)], "scales": np.float32(scales)}


def open_whisper() -> asyncnnfw.SessionOpener:
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)

    def transcribe(samples: np.ndarray) -> np.ndarray:
        features = processor(list(samples), sampling_rate=RATE, return_tensors="pt").input_features
        ids = model.generate(features, language="en", max_new_tokens=128)
        return np.array(processor.batch_decode(ids, skip_special_tokens=True))

    silence = np.zeros((1, LONGEST), np.float32)
    return asyncnnfw.open_session(transcribe, examples=[silence], batching=False)


@contextlib.asynccontextmanager
async def open_assistant(silero: str, generator: str = GENERATOR) -> AsyncIterator[Assistant]:
    transformers.logging.set_verbosity_error()
    voice = Voice()
    async with (
        open_silero(silero) as listener,
        open_whisper() as whisper,
        asyncnnfw.open_generator(generator) as writer,
        asyncnnfw.open_session(
            voice.model, examples=[voice.request("Hi.")], batching=False
        ) as piper,
    ):
        yield Assistant(listener, whisper, writer, piper, voice)


async def call(assistant: Assistant, recording: Path, samples: np.ndarray, replies: Path) -> None:
    """Plays a recording as a caller. A telephone or a WebSocket would take the place of this."""
    rate = assistant.voice.rate

    async def microphone():
        for chunk in np.pad(samples, (0, -len(samples) % STEP)).reshape(-1, STEP):
            yield chunk
            await asyncio.sleep(STEP / RATE)

    async def play(sound):
        file.write(sound)
        await asyncio.sleep(len(sound) / rate)

    with soundfile.SoundFile(replies / f"to_{recording.stem}.wav", "w", rate, 1) as file:
        await assistant.converse(recording.stem, microphone(), play)


async def main(args: argparse.Namespace) -> None:
    if len({path.stem for path in args.callers}) < len(args.callers):
        sys.exit("each recording needs a name of its own, since that is the caller's")
    recordings = {path: read_audio(path) for path in args.callers}
    args.replies.mkdir(parents=True, exist_ok=True)
    async with open_assistant(args.silero, args.generator) as assistant:
        await asyncio.gather(*(call(assistant, *each, args.replies) for each in recordings.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Talk with several callers at once.")
    parser.add_argument("silero", help="silero_vad.onnx, version 5 or later")
    parser.add_argument("callers", nargs="+", type=Path, help="a WAV file of each caller's speech")
    parser.add_argument("--generator", default=GENERATOR, help="a chat model's name or folder")
    parser.add_argument(
        "--replies", type=Path, default="replies", help="where to write the replies"
    )
    try:
        asyncio.run(main(parser.parse_intermixed_args()))
    except (asyncnnfw.Error, OSError, soundfile.SoundFileError) as error:
        sys.exit(str(error))

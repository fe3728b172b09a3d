"""The voice assistant, on its four real models. Piper speaks for the callers too."""

import asyncio
import importlib
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import pytest_asyncio
import soundfile
import soxr
from huggingface_hub import try_to_load_from_cache
from support import language_models
from support.needs import ROOT, corpus, installed, missing
from support.pools import until

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(600)]
SMOLLM2 = language_models.FOLDER / "smollm2"


@pytest.fixture(scope="module")
def example():
    for name in "piper", "torch", "transformers":
        installed(name)
    if not SMOLLM2.is_dir():
        missing("run `make language-models`")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        module = importlib.import_module("voice_assistant")
    for name, file in module.VOICE, (module.WHISPER, "model.safetensors"):
        if not (os.environ.get("CI") or try_to_load_from_cache(name, file)):
            pytest.skip(f"not cached: run `hf download {name} {file}`")
    return module


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def assistant(example):
    async with example.open_assistant(corpus("models", "silero_vad.onnx"), SMOLLM2) as opened:
        opened.voice.config["inference"].update(noise_scale=0, noise_w=0)  # The same every time.
        yield opened


async def speech(assistant, text):
    (sound,) = await assistant.piper.run(assistant.voice.request(text))
    samples = soxr.resample(sound.ravel(), assistant.voice.rate, 16000)
    return np.pad(samples, (4096, -len(samples) % 512))


def chunks(samples, pause=True):
    return np.pad(samples, (0, 32 * 512 * pause)).reshape(-1, 512)


async def test_speaking_over_a_reply_cancels_it_and_other_callers_go_on(assistant):
    story, france, italy = [
        await speech(assistant, text)
        for text in (
            "Tell me a long story about a dragon.",
            "What is the capital of France?",
            "What is the capital of Italy?",
        )
    ]
    replying, spoken_over = asyncio.Event(), asyncio.Event()
    played = {"alice": [], "bob": []}

    async def alice():
        for chunk in chunks(story):
            yield chunk
        await replying.wait()
        for chunk in chunks(france):
            yield chunk
        spoken_over.set()  # Backpressure has let no more than a few chunks go unheard.

    async def play_to_alice(sound):
        played["alice"].append(sound)
        replying.set()
        await spoken_over.wait()

    async def bob():  # He hangs up with no pause, so his question is the last group.
        for chunk in chunks(italy, pause=False):
            yield chunk

    async def play_to_bob(sound):
        played["bob"].append(sound)

    (first, second), (only,) = await asyncio.gather(
        assistant.converse("alice", alice(), play_to_alice),
        assistant.converse("bob", bob(), play_to_bob),
    )
    assert "dragon" in first.heard and "France" in second.heard and "Italy" in only.heard
    assert (first.interrupted, second.interrupted, only.interrupted) == (True, False, False)
    assert len(re.findall(r"[.!?](?: |$)", first.spoken)) <= 1
    assert "Paris" in second.spoken and "Rome" in only.spoken
    await until(lambda: not assistant.generator.stats().running)
    stats = assistant.generator.stats()
    assert (stats.running, stats.queued, stats.completed + stats.cancelled) == (0, 0, 3)

    # Whisper hears what the callers heard. Only a tenth of a second of the story is in it.
    for caller, wanted in ("alice", "capital of france"), ("bob", "capital of italy"):
        sound = soxr.resample(np.concatenate(played[caller]), assistant.voice.rate, 16000)
        (text,) = await assistant.whisper.run(np.pad(sound, (0, 480000))[None, :480000])
        assert wanted in text.item().lower()


async def test_the_command_answers_each_recording(assistant, tmp_path):
    for caller, country in ("alice", "France"), ("bob", "Italy"):
        samples = await speech(assistant, f"What is the capital of {country}?")
        soundfile.write(tmp_path / f"{caller}.wav", samples, 16000)
    command = [sys.executable, ROOT / "examples" / "voice_assistant.py", f"--generator={SMOLLM2}"]
    command += [corpus("models", "silero_vad.onnx"), "alice.wav", "bob.wav"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert re.search("assistant to alice: .*Paris", printed)
    assert re.search("assistant to bob: .*Rome", printed)
    for caller in "alice", "bob":
        sound, rate = soundfile.read(tmp_path / "replies" / f"to_{caller}.wav")
        assert len(sound) > rate and np.abs(sound).max() > 0.1

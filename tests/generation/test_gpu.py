"""Generators on WebGPU: a real GPU, or the software driver of .ci/vulkan."""

import asyncio

import pytest
from support.decoders import Reference, write_decoder
from support.gpus import need_gpu

from asyncnnfw import UnsupportedError, open_generator
from asyncnnfw._generation.trials import Trials

pytestmark = pytest.mark.asyncio

OPTIONS = {"software_gpu": True, "cpu_fallback": True}


async def test_streams_get_the_tokens_of_the_cpu_or_the_device_is_refused(folder):
    """On lavapipe, ONNX Runtime 1.32 gets this GroupQueryAttention wrong from 32 tokens up."""
    need_gpu("onnxruntime")
    try:
        generator = await open_generator(folder, device="gpu", engine_options=OPTIONS)
    except UnsupportedError as error:
        assert "differ from the CPU's" in str(error) and (folder / "genai_config.json").exists()
        return
    prompts = ["a", "hello there " * 8, "xyz"]
    async with generator:
        results = await asyncio.gather(*(generator.run(p, max_tokens=6) for p in prompts))
    assert [each.ids for each in results] == [Reference(folder).greedy(p, 6) for p in prompts]
    assert generator.batching.enabled and generator.batching.reason is None


async def test_a_device_with_other_logits_is_refused_unless_accepted(tmp_path, monkeypatch):
    need_gpu("onnxruntime")
    folder = write_decoder(tmp_path, "plain", context=4)
    step = Trials._step
    # The device is the one with more slots. It is wrong in the same way for every row.
    monkeypatch.setattr(Trials, "_step", lambda t, x: step(t, x) + (t.decoder.slots > 3))
    with pytest.raises(UnsupportedError, match=r"differ from the CPU's.*accept_mismatch"):
        await open_generator(folder, device="gpu", engine_options=OPTIONS)
    accepting = OPTIONS | {"accept_mismatch": True}
    async with open_generator(folder, device="gpu", engine_options=accepting) as generator:
        assert generator.device == "gpu"

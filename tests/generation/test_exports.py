"""A folder with safetensors goes through the real builder, and answers as transformers does."""

import asyncio
import hashlib
import json
import subprocess
import sys

import numpy as np
import onnx
import psutil
import pytest
from support.checkpoints import FAMILIES, WINDOW, shortfalls, write_checkpoint
from support.needs import installed
from support.pools import until

from asyncnnfw import ModelError, open_generator
from asyncnnfw._generation.exporting import exported
from asyncnnfw._generation.folder import ModelFolder
from asyncnnfw._models.cache import cache_folder
from asyncnnfw._runtime.jobs import Job
from asyncnnfw.serve._sources import read_generator

pytestmark = [pytest.mark.asyncio, pytest.mark.timeout(600), pytest.mark.usefixtures("builder")]

RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(0, 256, n).tolist() for n in (1, WINDOW - 3, WINDOW + 1, 70, 150)]
SETTINGS = {"max_tokens": 2 * WINDOW, "ignore_eos": True}


@pytest.fixture
def builder(one_torch_thread, monkeypatch):
    installed("onnxruntime_genai")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("family", FAMILIES)
async def test_each_family_is_right_past_its_window_in_pieces_shared_and_reused(tmp_path, family):
    module = write_checkpoint(tmp_path, family)
    # Int8 now and then takes a token that is all but the best. A wrong window gives about 1.
    for precision, worst, slack in ("float32", np.max, 1e-3), ("int8", np.mean, 0.1):
        async with open_generator(tmp_path, precision=precision) as generator:
            together = await asyncio.gather(*(generator.run(p, **SETTINGS) for p in PROMPTS))
            assert [await generator.run(prompt, **SETTINGS) for prompt in PROMPTS] == together
            await generator.run(PROMPTS[-1], max_tokens=1, cache_key="chat")
            branch = PROMPTS[-1][:100] + PROMPTS[1]
            reusing = await generator.run(branch, cache_key="chat", **SETTINGS)
        assert (generator.batching.evidence, generator.batching.reason) == ("proved", None)
        assert reusing.reused_tokens == 96
        for prompt, result in zip([*PROMPTS, branch], [*together, reusing], strict=True):
            assert worst(shortfalls(module, prompt, result.ids)) < slack


SECOND_START = """
import asyncio, subprocess, sys, asyncnnfw
async def main():
    for precision in "float32", "int8":
        async with asyncnnfw.open_generator(sys.argv[1], precision=precision) as generator:
            print((await generator.run("x", max_tokens=9, ignore_eos=True)).ids)
sys.modules["torch"] = sys.modules["onnxruntime_genai"] = subprocess.Popen = None
asyncio.run(main())
"""


async def test_a_repositorys_code_never_runs_and_a_second_start_needs_no_exporter(tmp_path):
    write_checkpoint(tmp_path, "Llama")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change_config(tmp_path, auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    first = []
    for precision in "float32", "int8":
        async with open_generator(tmp_path, precision=precision) as generator:
            first.append(str((await generator.run("x", max_tokens=9, ignore_eos=True)).ids))
    command = [sys.executable, "-P", "-c", SECOND_START, tmp_path]
    assert subprocess.check_output(command, text=True).splitlines() == first
    assert not (tmp_path / "ran").exists()


async def test_weights_that_would_be_made_up_are_refused(tmp_path):
    write_checkpoint(tmp_path, "Llama")
    change_config(tmp_path, num_hidden_layers=3)
    with pytest.raises(ModelError, match=r"cannot export .* no weights for 'model.layers.2"):
        await open_generator(tmp_path)


async def test_cancelling_ends_the_export_and_keeps_nothing(tmp_path, monkeypatch):
    def exporters():
        return [each for each in psutil.Process().children() if "builder:" in str(each.cmdline())]

    monkeypatch.setenv("ASYNCNNFW_CACHE", str(tmp_path / "cache"))
    write_checkpoint(folder := tmp_path / "model", "Llama")
    opening = asyncio.ensure_future(open_generator(folder))
    await until(exporters)
    (exporter,) = exporters()
    exporter.suspend()
    opening.cancel()
    await until(lambda: not exporter.is_running())
    await until(lambda: [each.name for each in cache_folder().glob("models/*/*")] == ["lock"])


async def test_cuda_gets_attention_in_float16(tmp_path):
    """The export runs here on the CPU. No test has CUDA."""
    module = write_checkpoint(tmp_path / "model", "Qwen3")
    folder = exported(ModelFolder.read(tmp_path / "model", Job()), "float32", "CUDA", Job())
    graph = onnx.load(folder.model_file, load_external_data=False).graph
    assert "GroupQueryAttention" in {node.op_type for node in graph.node}
    assert graph.input[-1].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    async with open_generator(folder.model_file) as generator:
        result = await generator.run(PROMPTS[3], **SETTINGS)
    assert shortfalls(module, PROMPTS[3], result.ids).mean() < 0.1


async def test_the_server_watches_the_weights_that_an_export_is_made_from(tmp_path):
    write_checkpoint(tmp_path, "Llama")
    hashes, is_unchanged, _ = read_generator(tmp_path, Job())
    weights = tmp_path / "model.safetensors"
    assert hashes["sha256"] == hashlib.sha256(weights.read_bytes()).hexdigest() and is_unchanged()
    weights.write_bytes(b"new")
    assert not is_unchanged()

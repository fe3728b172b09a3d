"""Exports a language model with ONNX Runtime's model builder. It runs in a child process."""

import importlib
import json
import runpy
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from asyncnnfw._errors import ModelError
from asyncnnfw._runtime.jobs import Watcher
from asyncnnfw._tensors.dtypes import Array

_KEPT = ("model.onnx", "model.onnx.data", "genai_config.json", "tokenizer.json")
# With these a config could name code, on the hub or in its repository, or another file of weights.
_UNTRUSTED = ("auto_map", "attn_implementation", "_attn_implementation", "transformers_weights")
_OPTIONS = (
    "hf_token=false",
    "hf_remote=false",
    "windowed_kv_cache=false",  # Streams may go back to reuse tokens that have left the window.
    "fuse_qk_norm_gqa=false",  # The CPU, which checks a GPU's logits, lacks the fused form.
)
_CHECKED_TOKENS = 48
# The largest error, as a share of the spread of the logits. Gemma's export rounds a constant.
_LIMITS = {"fp32": 0.01, "fp16": 0.1}


@dataclass(frozen=True)
class Build:
    home: Path
    files: Sequence[Path]
    precision: str
    provider: str
    """These two are the builder's own names."""
    target: Path


def build(task: Build, step: Watcher) -> None:
    source, built = _staged(task), task.target.parent
    places = "-i", source, "-o", built, "-c", tempfile.mkdtemp()
    choices = "-p", task.precision, "-e", task.provider, "--extra_options", *_OPTIONS
    sys.argv[1:] = map(str, (*places, *choices))
    try:
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    except NotImplementedError as error:
        raise ModelError(
            f"ONNX Runtime's model builder says: {str(error).replace(f' {source}', '')} "
            "Try `optimum-cli export onnx -m MODEL --task text-generation-with-past FOLDER`"
        ) from None
    for each in built.iterdir():
        if each.name not in _KEPT:
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    step("Comparing the export with transformers", 0, None)
    ids, expected = _original_logits(source)
    if limit := _LIMITS.get(task.precision):
        change = (_exported_logits(task.target, ids) - expected).std() / expected.std()
        if not change <= limit:
            raise ModelError(
                f"its logits in {task.precision} differ from those of transformers by {change:.1%}"
            )


def _staged(task: Build) -> Path:
    """Gives the tools a folder with only the files that we chose, so with no code and no pickle."""
    folder = Path(tempfile.mkdtemp())
    for file in task.files:
        (copy := folder / file.relative_to(task.home)).parent.mkdir(parents=True, exist_ok=True)
        if file.name not in ("config.json", "tokenizer_config.json"):
            copy.symlink_to(file)
            continue
        settings = json.loads(file.read_bytes())
        if file.name == "config.json":
            # The builder adds 1 to Gemma's norms in the type that it loaded them in.
            settings |= {"dtype": "float32", "torch_dtype": "float32"}
        copy.write_text(json.dumps(_trusted(settings)))
    return folder


def _trusted(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _trusted(each) for key, each in value.items() if key not in _UNTRUSTED}


def _original_logits(source: Path) -> tuple[Array, Array]:
    """Returns some ids, and their logits."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    module, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, trust_remote_code=False, attn_implementation="eager", output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(f"it has no weights for {missing[0]!r}, which would be made up")
    config = module.config.get_text_config()
    # The builder leaves out some models' window, which is put back when the export is opened.
    limits = getattr(config, "sliding_window", None), config.max_position_embeddings
    length = min(filter(None, (_CHECKED_TOKENS, *limits)))
    ids = np.random.default_rng(0).integers(0, config.vocab_size * 3 // 4, (1, length))
    with torch.no_grad():
        return ids, module(torch.from_numpy(ids)).logits.numpy()


def _exported_logits(model: Path, ids: Array) -> Array:
    session = importlib.import_module("onnxruntime").InferenceSession(
        model, providers=["CPUExecutionProvider"]
    )
    decoder = json.loads(model.with_name("genai_config.json").read_bytes())["model"]["decoder"]
    given = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.arange(ids.size)[None],
    }
    feed = {}
    for each in session.get_inputs():
        if each.name in given:
            feed[each.name] = given[each.name]
        elif each.name.startswith("past_key_values."):
            size = each.shape[3] if isinstance(each.shape[3], int) else decoder["head_size"]
            dtype = np.float16 if "float16" in each.type else np.float32
            feed[each.name] = np.zeros((1, each.shape[1], 0, size), dtype)
        else:
            raise ModelError(f"it takes {each.name!r}, which a generator cannot give")
    logits: Array = session.run(["logits"], feed)[0]
    return logits

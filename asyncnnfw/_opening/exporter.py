"""Exports a Hugging Face folder with PyTorch. It runs in a child process."""

import importlib
import inspect
import json
from pathlib import Path
from typing import Any

import numpy as np

from asyncnnfw._errors import ModelError
from asyncnnfw._opening.exports import write_export
from asyncnnfw._runtime.jobs import Job, Watcher

_YOURSELF = "load the module yourself, and open that with examples"


def export(task: tuple[Path, str, Path], _: Watcher) -> None:
    folder, kind, path = task
    if not (loader := getattr(importlib.import_module("transformers"), kind, None)):
        raise ModelError(f"transformers has no class {kind!r}, and its own code never runs")
    module, report = loader.from_pretrained(
        folder,
        trust_remote_code=False,
        use_safetensors=True,
        attn_implementation="eager",  # A config could otherwise name code on the hub.
        dtype="float32",
        output_loading_info=True,
    )
    missing = sorted(report["missing_keys"])
    if lacking := [name for name in missing if not name.startswith("pooler.")]:
        raise ModelError(f"it has no weights for {lacking[0]!r}, which {kind} would make up")
    if missing:
        module.pooler = None
    module.config.use_cache = False
    write_export(module.eval(), _examples(module, folder), path, Job())


def _examples(module: Any, folder: Path) -> list[dict[str, Any]]:
    config, random, first = module.config, np.random.default_rng(0), module.main_input_name
    takes = inspect.signature(module.forward).parameters
    if "decoder_input_ids" in takes:
        raise ModelError(f"it has an encoder and a decoder; {_YOURSELF}")
    if first == "input_ids" and "pixel_values" not in takes:
        examples = []
        for length in 7, 12:
            ids = random.integers(3, min(config.vocab_size, 999), (2, length))
            mask = (np.arange(length) < [[length], [length - 2]]).astype(np.int64)
            has_types = "token_type_ids" in takes and getattr(config, "type_vocab_size", 0) > 1
            types = {"token_type_ids": 1 - mask} if has_types else {}
            examples.append({"input_ids": ids, "attention_mask": mask, **types})
        return examples
    if first == "input_values":
        return [{first: random.standard_normal((2, n), np.float32)} for n in (8000, 12_000)]
    if first == "pixel_values":
        shape = 2, getattr(config, "num_channels", 3), *_image_size(config, folder)
        return [{first: random.standard_normal(shape, np.float32)}]
    raise ModelError(f"its inputs are not those of a model of text, images or sound; {_YOURSELF}")


def _image_size(config: Any, folder: Path) -> tuple[int, int]:
    """Finds the size that the model's image processor gives."""
    file = folder / "preprocessor_config.json"
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    cropped = settings.get("do_center_crop", True) and settings.get("crop_size")
    size = cropped or settings.get("size") or getattr(config, "image_size", None)
    if isinstance(size, dict) and "longest_edge" not in size:
        size = size.get("shortest_edge") or (size["height"], size["width"])
    if not isinstance(size, int | list | tuple) or "max_size" in settings:
        raise ModelError(f"its images have no one size; {_YOURSELF}")
    return (size, size) if isinstance(size, int) else (size[0], size[1])

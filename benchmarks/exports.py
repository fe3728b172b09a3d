"""Public models that the hub has only for PyTorch. Each is exported once, into build/models."""

import functools
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import in_child

FOLDER = Path(__file__).parent.parent / "build" / "models"
RESNET, RERANKER = "microsoft/resnet-50", "cross-encoder/ms-marco-MiniLM-L6-v2"


def _path(repository: str) -> Path:
    return FOLDER / f"{repository.partition('/')[2]}.onnx"


@functools.cache
def can_have(repository: str) -> bool:
    if not (possible := _path(repository).exists() or bool(find_spec("transformers"))):
        print(f"{repository} is left out: exporting it needs TORCH=1", file=sys.stderr)
    return possible


def exported(repository: str) -> Path:
    path = _path(repository)
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        in_child(_export, repository, unfinished := path.with_suffix(".part"))
        unfinished.rename(path)
    return path


def _export(repository: str, path: Path) -> None:
    import torch
    import transformers

    if repository == RESNET:
        module = transformers.AutoModelForImageClassification.from_pretrained(repository)
        inputs, axes = {"pixel_values": torch.rand(2, 3, 224, 224)}, {0: "batch"}
    else:
        module = transformers.AutoModelForSequenceClassification.from_pretrained(repository)
        names = "input_ids", "attention_mask", "token_type_ids"
        inputs = {name: torch.ones(2, 8, dtype=torch.int64) for name in names}
        axes = {0: "batch", 1: "length"}
    shapes = dict.fromkeys(inputs, axes)
    torch.onnx.export(
        module, (), path, kwargs=inputs, dynamic_shapes=shapes, external_data=False, verbose=False
    )

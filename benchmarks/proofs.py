"""What the proofs cost at open, in seconds of CPU."""

import functools
import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import asyncnnfw.sync
from asyncnnfw._models.readers import read_graph
from asyncnnfw._models.source import read_model
from asyncnnfw._proof.analysis import analyse
from asyncnnfw._proof.padding.proof import prove_padding
from benchmarks.field import Settings
from benchmarks.harness import Row, in_child, medians
from benchmarks.workloads import MINILM


def both_proofs(path: Path) -> float:
    with read_model(path) as source:
        start = time.process_time()
        model = read_graph(source, "")
        names = list(model.main.inputs)
        shapes = [model.main.declared(name) or () for name in names]
        rows = analyse(model, shapes, model.main.outputs, {})
        zeros = dict.fromkeys(range(len(names)), np.array(0))
        dtypes = [zero.dtype for zero in zeros.values()]
        mask = names.index("attention_mask")
        padding = prove_padding(model, shapes, dtypes, rows.input_axes or (), zeros, mask)
        assert rows.proves and not padding.obstacle
        return time.process_time() - start


def opening(name: str, side: int) -> float:
    """The weights are random, and the sizes are those of the published model."""
    import transformers as t

    if name == "DETR":
        backbone = t.ResNetConfig(out_features=["stage4"])
        module = t.DetrForObjectDetection(t.DetrConfig(backbone_config=backbone))
    else:
        module = t.Dinov2Model(t.Dinov2Config(hidden_size=384, num_attention_heads=6))
    image = np.random.default_rng(0).random((1, 3, side, side), np.float32)
    start = time.process_time()
    with asyncnnfw.sync.open_session(module.eval(), examples=[image]) as session:
        assert session.batching.evidence == "proved"
        return time.process_time() - start


def proofs(settings: Settings) -> Iterator[Row]:
    """The proofs: seconds of CPU, each in a fresh process"""
    trials = {}
    if settings.wants("proofs", MINILM):
        trials[f"Both proofs on `{MINILM}`"] = both_proofs, settings.workload(MINILM).path
    for name, side in ("DINOv2", 224), ("DETR", 480), ("DETR", 800):
        if settings.wants("proofs", name) and importlib.util.find_spec("transformers"):
            trials[f"Opening {name} as a module, {side} pixels square"] = opening, name, side
    for measure, call in trials.items():
        seconds = medians({measure: functools.partial(in_child, *call)}, min(settings.rounds, 3))
        yield {"Measure": measure, "Seconds": f"{seconds[measure]:.2f}"}

"""Which engines may run on a GPU that Ray assigned. test_ray.py has the refusal on a cluster."""

import pytest

from asyncnnfw import UnsupportedError
from asyncnnfw._engines.registry import engine_named
from asyncnnfw.serve._assignment import check_gpus


@pytest.mark.parametrize(
    ("provider", "devices", "assigned", "on_node", "allowed"),
    [
        ("WebGPU", ["gpu"], ["1"], 2, False),
        ("WebGPU", ["cpu", "gpu"], ["0"], 2, False),
        ("OpenVINO", ["gpu"], ["1"], 1, False),  # Ray itself was started with only the second.
        ("WebGPU", ["gpu"], ["0"], 1, True),
        ("WebGPU", ["gpu"], [], 2, True),
        ("WebGPU", ["cpu"], ["1"], 2, True),
        ("CUDA", ["gpu"], ["1"], 2, True),
    ],
)
def test_a_provider_must_read_the_assignment(
    provider, devices, assigned, on_node, allowed, monkeypatch
):
    engine = type(engine_named("onnxruntime"))
    monkeypatch.setattr(engine, "settings", lambda *_: {"provider": provider})
    if allowed:
        check_gpus("onnxruntime", devices, {}, assigned, on_node)
    else:
        with pytest.raises(UnsupportedError, match=f"Ray assigned GPU {assigned[0]}"):
            check_gpus("onnxruntime", devices, {}, assigned, on_node)

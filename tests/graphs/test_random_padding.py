"""No random graph's padding is proved and yet changes an answer, at any length or value.

ASYNCNNFW_GRAPHS=20000 tries that many.
"""

import itertools
import os

import numpy as np
import pytest
from support.needs import package
from support.proofs import Rejected, as_ir, stock
from support.random_masked import INPUTS, RandomMasked

from asyncnnfw._models.readers import read_graph
from asyncnnfw._models.source import read_model
from asyncnnfw._proof.padding.proof import prove_padding

GRAPHS = int(os.environ.get("ASYNCNNFW_GRAPHS", "600"))
pytestmark = pytest.mark.timeout(120 + GRAPHS)


def proof_of(model):
    with read_model(model) as source:
        graph = read_graph(source, "")
        shapes = [graph.main.declared(name) for name in graph.main.inputs]
        dtypes = [np.dtype("f4"), np.dtype("i8"), np.dtype("i8")]
        fills = {i: np.zeros((), dtype) for i, dtype in enumerate(dtypes)}
        return prove_padding(graph, shapes, dtypes, [0] * 3, fills, mask=2)


def changes(run, proof):
    """Says how padding changes a result. A padded run may fail, since it is then run alone."""
    random = np.random.default_rng(0)
    for (length, padded), scale in itertools.product(
        [(1, 3), (2, 4), (4, 7), (6, 20)], [0, 1, 1e5]
    ):
        if length not in proof.lengths or padded not in proof.lengths:
            continue
        x = scale * random.standard_normal((2, length, 4), np.float32) + 0.0  # No -0.
        ids, mask = random.integers(0, 9, (2, length)), np.ones((2, length), int)
        ids[1], mask[1, 1:] = 5, random.integers(0, 2, length - 1)
        request = x, ids, mask
        widths = [(0, 0), (0, padded - length), (0, 0)]
        try:
            (got,) = run([np.pad(array, widths[: array.ndim]) for array in request])
        except Rejected:
            continue
        (wanted,) = run(request)
        got = got[:, :length] if proof.axes else got
        size = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)).max(initial=1)
        if got.shape != wanted.shape or not np.allclose(got, wanted, 1e-3, 1e-3 * size, True):
            return f"at length {length} of {padded}, for values of about {scale}"
    return None


def test_onnx():
    proved, wrong = 0, {}
    for seed in range(GRAPHS):
        proof = proof_of(model := RandomMasked(seed).model)
        if not proof.obstacle:
            proved += 1
            wrong[seed] = changes(stock(model), proof)
    assert not {seed: how for seed, how in wrong.items() if how}
    assert 0.15 < proved / GRAPHS < 0.7


def test_openvino_ir(tmp_path):
    core, proved, wrong = package("openvino").Core(), 0, {}
    for seed in range(GRAPHS // 4):
        try:
            proof = proof_of(path := as_ir(RandomMasked(seed).model, tmp_path))
        except Rejected:
            continue
        if not proof.obstacle:
            compiled = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

            def run(inputs, compiled=compiled):
                request = compiled.create_infer_request()
                try:
                    return [request.infer(dict(zip(INPUTS, inputs, strict=True)))[0]]
                except RuntimeError as error:
                    raise Rejected(error) from None

            proved += 1
            wrong[seed] = changes(run, proof)
    assert not {seed: how for seed, how in wrong.items() if how}
    assert proved > GRAPHS / 40

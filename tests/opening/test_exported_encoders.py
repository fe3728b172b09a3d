"""Transformers as their exporters, optimizers and quantizers write them, padded by proof."""

import numpy as np
import pytest
from support.needs import minilm, package
from support.pools import gathering, outcomes

from asyncnnfw import open_session

torch, transformers = package("torch"), package("transformers")
pytestmark = [pytest.mark.asyncio, pytest.mark.filterwarnings("ignore")]

NAMES = ["input_ids", "attention_mask"]
SIZES = {"vocab_size": 99, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
IDS = torch.arange(14).reshape(2, 7) + 3
EXAMPLE = IDS, torch.ones_like(IDS)


class Pooled(torch.nn.Module):
    def __init__(self, kind, attention="sdpa"):
        super().__init__()
        config = transformers.AutoConfig.for_model(kind, **SIZES, initializer_range=0.2)
        config.use_cache = False
        self.model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        self.eval()

    def forward(self, input_ids, attention_mask):
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        mask = attention_mask[..., None].float()
        return tokens, (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


def traced(module, path):
    axes = {name: {0: "rows", 1: "length"} for name in NAMES}
    torch.onnx.export(module, EXAMPLE, path, input_names=NAMES, dynamic_axes=axes, dynamo=False)
    return path


async def assert_padded_by_proof(model, **options):
    async with open_session(model, **gathering(3), **options) as session:
        assert (session.batching.evidence, session.batching.padding) == ("proved", "proved")
        requests = []
        for length in 40, 41, 42:  # The pool pads so little whatever it has timed.
            ids = np.arange(length)[None] * length % 90 + 3
            arrays = ids, np.arange(length)[None] != 4, ids * 0
            requests.append(arrays[: len(session.inputs)])
        results = await outcomes(session, requests)
        assert session.stats().padding_share > 0
    async with open_session(model, batching=False, **options) as session:
        for request, result in zip(requests, results, strict=True):
            for got, wanted in zip(result, await session.run(request), strict=True):
                np.testing.assert_allclose(got, wanted, atol=1e-4, strict=True)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "mpnet", "llama"])
async def test_a_module(kind):
    module = Pooled(kind, "eager" if kind in ("mpnet", "roberta") else "sdpa")
    await assert_padded_by_proof(module, examples=[EXAMPLE])


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
async def test_a_traced_export(kind, attention, tmp_path):
    await assert_padded_by_proof(traced(Pooled(kind, attention), tmp_path / "model.onnx"))


@pytest.mark.parametrize("version", [18, 23])
async def test_an_export_by_torch_export(version, tmp_path):
    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2
    path = tmp_path / "model.onnx"
    torch.onnx.export(Pooled("bert"), EXAMPLE, path, dynamic_shapes=shapes, opset_version=version)
    await assert_padded_by_proof(path)


async def test_openvino_ir(tmp_path):
    openvino, path = package("openvino"), tmp_path / "model.xml"
    example = dict(zip(NAMES, EXAMPLE, strict=True))
    openvino.save_model(openvino.convert_model(Pooled("roberta"), example_input=example), path)
    await assert_padded_by_proof(path)


@pytest.mark.parametrize("multi_head", [False, True])
async def test_fused_attention_from_transformers_4(multi_head, tmp_path):
    options = package("onnxruntime.transformers.fusion_options").FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    optimize = package("onnxruntime.transformers.optimizer").optimize_model
    fused = optimize(str(minilm()), optimization_options=options, opt_level=0)
    assert fused.get_nodes_by_op_type("MultiHeadAttention" if multi_head else "Attention")
    fused.save_model_to_file(path := str(tmp_path / "fused.onnx"))
    await assert_padded_by_proof(path)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
async def test_static_int8(form, tmp_path):
    quantization, path = package("onnxruntime.quantization"), tmp_path / "int8.onnx"

    class Examples(quantization.CalibrationDataReader):
        left = iter([{name: x.numpy() for name, x in zip(NAMES, EXAMPLE, strict=True)}])

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(
        traced(Pooled("bert", "eager"), tmp_path / "model.onnx"),
        path,
        Examples(),
        quantization.QuantFormat[form],
        op_types_to_quantize=["MatMul"],
    )
    await assert_padded_by_proof(path)


async def test_clip_as_ir_is_batched_though_ir_cannot_say_that_its_inputs_are_equally_long(
    tmp_path,
):
    openvino, path = package("openvino"), tmp_path / "model.xml"
    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * 2
    program = torch.export.export(Pooled("clip_text_model"), EXAMPLE, dynamic_shapes=shapes)
    openvino.save_model(openvino.convert_model(program), path)
    async with open_session(path, workers=1) as session:
        assert session.batching.evidence == "proved"
        await outcomes(session, [[IDS[:1, :6], EXAMPLE[1][:1, :3]]] * 8)
        assert session.stats().mean_batch_size == 1


async def test_assignments_in_an_export_of_one_row(tmp_path):
    class Boxes(torch.nn.Module):
        def forward(self, x):
            y = x.sigmoid()
            y[..., :2] *= 2
            y[:, 0] = 1
            return y

    x, path = torch.rand(8, 1, 40, 5), tmp_path / "model.onnx"
    torch.onnx.export(Boxes(), (x[0],), path, dynamo=False)
    async with open_session(path, **gathering(8)) as session:
        assert session.batching.evidence == "proved"
        for row, (y,) in zip(x, await outcomes(session, list(x)), strict=True):
            np.testing.assert_allclose(y, Boxes()(row), atol=1e-6)

"""`export`, and the exports that are kept for Hugging Face folders."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support.engines import require
from support.needs import package

from asyncnnfw import InputError, ModelError, compile_model, export, open_session
from asyncnnfw._cli import main

torch, transformers = package("torch"), package("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def bert(kind="BertForSequenceClassification"):
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **SIZES)
    return getattr(transformers, kind)(config).eval()


@pytest.mark.asyncio
async def test_a_module_is_written_and_compiled(tmp_path):
    module = torch.nn.Linear(8, 2).eval()
    require("openvino")
    await export(module, tmp_path / "model.onnx", examples=[X[:1]])
    options = {"engine": "openvino", "device": "cpu", "examples": [X[:1]]}
    await compile_model(module, tmp_path / "model.blob", **options)
    for name in "model.onnx", "model.blob":
        async with open_session(tmp_path / name) as session:
            wanted = module(torch.tensor(X)).detach()
            np.testing.assert_allclose((await session.run(X))[0], wanted, atol=1e-5)


@pytest.mark.asyncio
async def test_a_file_that_would_lose_a_branch_is_not_written(tmp_path):
    class Branches(torch.nn.Module):
        def forward(self, x):
            return x if x.shape[1] <= 6 else -x

    with pytest.raises(ModelError, match="holds only for sizes of 0 to 6"):
        await export(Branches().eval(), tmp_path / "model.onnx", examples=[X[:, :3], X[:, :4]])
    with pytest.raises(InputError, match="export takes a PyTorch module"):
        await export(np.tanh, tmp_path / "model.onnx", examples=[X])
    assert not list(tmp_path.iterdir())


def test_a_folder_is_exported_once_and_then_opens_without_pytorch(tmp_path, capsys):
    (module := bert()).save_pretrained(folder := tmp_path / "bert")
    assert main(["export", str(folder), "-o", str(tmp_path / "copy.onnx")]) == 0
    assert "copy.onnx" in capsys.readouterr().out
    program = f"""if True:
        import subprocess, sys, asyncnnfw.sync
        sys.modules["torch"] = subprocess.Popen = None
        for model in {str(folder)!r}, {str(tmp_path / "copy.onnx")!r}:
            with asyncnnfw.sync.open_session(model) as session:
                assert session.batching.padding == "proved"
                print(session.run([[[5, 6, 7]], [[1, 1, 1]], [[0, 0, 0]]])["logits"].tolist())
        """
    printed = subprocess.check_output([sys.executable, "-P", "-c", program], text=True)
    wanted = module(torch.tensor([[5, 6, 7]])).logits.detach()
    np.testing.assert_allclose(list(map(json.loads, printed.splitlines())), [wanted] * 2, atol=1e-5)


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("BertForSequenceClassification", "no weights for 'classifier"),
        ("Own", "own code never runs"),
    ],
)
async def test_no_weight_is_made_up_and_no_code_of_the_folders_runs(tmp_path, saved, message):
    bert("BertModel").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"architectures": [saved], "auto_map": {"AutoModel": "own.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ModelError, match=message):
        await open_session(tmp_path)
    assert not (tmp_path / "ran").exists()

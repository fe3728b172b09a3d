"""Real language models, exported by their makers' tools. `make language-models` runs this file.

Each exporter needs other versions of transformers, so each gets an environment of its own, which
borrows PyTorch from this one.
"""

import argparse
import os
import shutil
import site
import subprocess
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = Path(os.environ.get("ASYNCNNFW_LANGUAGE_MODELS") or ROOT / ".language-models")
SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"

_BUILD = "-m onnxruntime_genai.models.builder -i {source} -o {out} -c {scratch} -e cpu"
_OPTIMUM = (
    "-m optimum.commands.optimum_cli export {} -m {{source}} --task text-generation-with-past"
)
_TOOLS = {
    "builder": ["onnxruntime-genai==0.18.0", "onnx-ir"],
    "optimum": ["optimum-onnx==0.1.0", "transformers<4.58"],
    "optimum-intel": ["optimum-intel"],
}
EXPORTS = {
    "smollm2": (SMOLLM2, "builder", f"{_BUILD} -p fp32 --extra_options hf_token=false"),
    "smollm2-int4": (SMOLLM2, "builder", f"{_BUILD} -p int4 --extra_options hf_token=false"),
    "smollm2-int8": (SMOLLM2, "builder", f"{_BUILD} -p int8 --extra_options hf_token=false"),
    "smollm2-optimum": (SMOLLM2, "optimum", _OPTIMUM.format("onnx") + " {out}"),
    "distilgpt2": (DISTILGPT2, "optimum", _OPTIMUM.format("onnx") + " {out}"),
    "smollm2-ir": (
        SMOLLM2,
        "optimum-intel",
        _OPTIMUM.format("openvino") + " --weight-format fp32 {out}",
    ),
    "smollm2-ir-int8": (
        SMOLLM2,
        "optimum-intel",
        _OPTIMUM.format("openvino") + " --weight-format int8 {out}",
    ),
}
_FOR_TESTS = ["smollm2", "smollm2-int4", "smollm2-optimum", "distilgpt2"]


def weights(model, download=False):
    """The folder of a model as its maker published it."""
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "*token*.json", "vocab.json", "merges.txt"]
    return snapshot_download(
        model,
        allow_patterns=[*files, "model.safetensors"],
        ignore_patterns=["*/*"],
        local_files_only=not download,
    )


def _environment(folder, packages):
    python = folder / "bin" / "python"
    if not folder.exists():
        venv.create(folder, symlinks=True)
        (own,) = folder.glob("lib/*/site-packages")
        (own / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        pip, torch = [python, "-m", "pip", "--quiet"], f"torch=={version('torch')}"
        install = [*pip, "install", "--no-compile", "--no-warn-conflicts", torch, *packages]
        subprocess.run(install, check=True)
        # optimum-intel needs neither here. One reports usage, and one may not suit our PyTorch.
        subprocess.run(
            [*pip, "uninstall", "--yes", "openvino-telemetry", "torchvision"], check=True
        )
    return python


def export(names):
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in names if not (FOLDER / name).exists()):
            model, tool, command = EXPORTS[name]
            python = _environment(Path(scratch, tool), _TOOLS[tool])
            out = FOLDER / f"{name}.part"
            shutil.rmtree(out, ignore_errors=True)
            places = {"source": weights(model, download=True), "out": out, "scratch": scratch}
            words = [word.format(**places) for word in command.split()]
            subprocess.run([python, *words], check=True, cwd=scratch)
            out.rename(FOLDER / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(EXPORTS)}; by default the tests'")
    export(parser.parse_args().names or _FOR_TESTS)

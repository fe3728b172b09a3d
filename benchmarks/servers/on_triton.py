"""Triton's own program with its Python backend, taken from the `nvidia-pytriton` wheel.

Run as a script, this starts it. Triton then imports the same file as the model. PyTriton's usual
way adds a hop through another process.
"""

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import batches
import numpy as np

CONFIG = """
backend: "python"
max_batch_size: {BATCH}
input [{{ name: "{INPUT}", data_type: TYPE_FP32, dims: [-1] }}]
output [{{ name: "{OUTPUT}", data_type: TYPE_FP32, dims: [-1] }}]
instance_group [{{ kind: KIND_CPU, count: {WORKERS} }}]
dynamic_batching {{ max_queue_delay_microseconds: {DELAY} }}
"""


class TritonPythonModel:
    def initialize(self, arguments: object) -> None:
        self.utils = importlib.import_module("triton_python_backend_utils")
        self.output = os.environ["OUTPUT"]

    def execute(self, requests: list[Any]) -> list[Any]:
        rows = batches.run(np.concatenate([each.inputs()[0].as_numpy() for each in requests]))
        response, tensor = self.utils.InferenceResponse, self.utils.Tensor
        return [response([tensor(self.output, row)]) for row in rows[:, None]]


def main(folder: Path, flags: list[str]) -> None:
    packages = Path(sysconfig.get_path("platlib"))
    triton = packages / "pytriton" / "tritonserver"
    backend = shutil.copytree(triton / "backends" / "python", folder / "backends" / "python")
    stubs = triton / "python_backend_stubs" / sysconfig.get_python_version()
    shutil.copy(stubs / "triton_python_backend_stub", backend)
    version = folder / "models" / Path(os.environ["MODEL"]).stem / "1"
    version.mkdir(parents=True)
    shutil.copy(__file__, version / "model.py")
    shutil.copy(batches.__file__, version)
    (version.parent / "config.pbtxt").write_text(CONFIG.format_map(os.environ))
    libraries = [packages / "nvidia_pytriton.libs", triton / "lib", Path(sys.base_prefix) / "lib"]
    os.environ["LD_LIBRARY_PATH"] = ":".join(map(str, libraries))
    # The backend's interpreter takes its packages from the first Python on the path.
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    flags += [f"--model-repository={folder / 'models'}", f"--backend-directory={backend.parent}"]
    os.execv(triton / "bin" / "tritonserver", ["tritonserver", *flags])


if __name__ == "__main__":
    main(Path.cwd(), sys.argv[1:])

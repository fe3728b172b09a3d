import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.needs import ROOT, missing

# Ray listens on every interface and leaves processes behind, so it gets a network with only
# loopback, and a process tree that ends with the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.mark.timeout(300)
def test_replicas_serve_every_kind_of_model_and_refuse_a_gpu_that_is_not_theirs():
    if not importlib.util.find_spec("ray"):
        missing("the ray extra is not installed")
    if subprocess.run(["env", *ISOLATED, "true"]).returncode:
        missing("cannot make a network namespace; this needs unshare and ip")
    with tempfile.TemporaryDirectory() as home:  # tmp_path is too long for Ray's socket names.
        # Without this file Ray 2.61 asks cloud metadata services where it runs, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | {
            "HOME": home,
            "PYTHONPATH": str(ROOT / "tests"),
            "PYTHONSAFEPATH": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Use loopback; look for no outward route.
        }
        Path(home, "examples").symlink_to(ROOT / "examples")
        command = [*ISOLATED, sys.executable, "-m", "support.ray_cluster", home]
        subprocess.run(command, env=env, cwd=home, check=True)

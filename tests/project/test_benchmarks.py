import importlib.util
import re
import subprocess
import sys

from support.needs import ROOT, corpus, missing


def test_the_benchmark_command_runs_every_kind_of_peer_with_right_answers():
    if not importlib.util.find_spec("batched"):
        missing("the bench dependency group is not installed")
    command = [sys.executable, "-m", "benchmarks", f"--corpus={corpus()}", "--rounds=1"]
    command += ["--seconds=0.02", "headline/resnet8", "corpus/mnist_l", "poisson/hello", "import"]
    command += ["streams/silero", "streams/hello"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"^\| `(.+?)`", done.stdout, re.M) == [
        "resnet8_float",
        "hello_world_float",
        "silero_vad",
        "hello_world_float",
        "import asyncnnfw",
    ]
    assert len(re.findall(r": \d+\.\d\dx", done.stdout)) == 6
    assert re.findall(r"(\S+) is left out", done.stderr) == ["mnist_lstm_float"]

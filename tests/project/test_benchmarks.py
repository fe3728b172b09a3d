import importlib.util
import re
import shutil
import subprocess
import sys

from support.needs import ROOT, corpus, missing
from support.npus import need_hexagon


def benchmark(folder, *filters):
    if not importlib.util.find_spec("batched"):
        missing("the bench dependency group is not installed")
    command = [sys.executable, "-m", "benchmarks", f"--corpus={folder}", "--rounds=1"]
    command += ["--seconds=0.02", *filters]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_benchmark_command_runs_every_kind_of_peer_with_right_answers():
    for model in "resnet8_float", "hello_world_float":
        corpus("models", f"{model}.tflite")
    corpus("models", "silero_vad.onnx")
    corpus("models", "while_000.circle")
    filters = "headline/resnet8", "corpus/while", "poisson/hello", "import"
    done = benchmark(corpus(), *filters, "streams/silero", "streams/hello")
    assert re.findall(r"^\| `(.+?)`", done.stdout, re.M) == [
        "resnet8_float",
        "hello_world_float",
        "silero_vad",
        "hello_world_float",
        "import asyncnnfw",
    ]
    assert len(re.findall(r": \d+\.\d\dx", done.stdout)) == 6
    assert re.findall(r"(\S+) is left out", done.stderr) == ["while_000"]


def test_the_benchmark_of_compiling_runs_with_right_answers():
    need_hexagon()
    corpus("models", "mnist.onnx")
    command = [sys.executable, "-m", "benchmarks.compiling", "mnist", "--rounds=1"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert re.findall(r"^\| `mnist` \| (\w+)", printed, re.M) == ["QNN", "OpenVINO"]


def test_a_corpus_with_no_recorded_cases_is_measured_on_made_up_inputs(tmp_path):
    (tmp_path / "models").mkdir()
    for model in "ad01_float.tflite", "silero_vad.onnx":
        shutil.copy(corpus("models", model), tmp_path / "models")
    done = benchmark(tmp_path, "corpus/8")
    compared = re.findall(r"^\| `(.+?)`.*: \d+\.\d\dx", done.stdout, re.M)
    assert compared == [
        "ad01_float",
        "silero_vad",
    ]


def test_grpc_is_measured_beside_http():
    corpus("models", "ad01_float.tflite")
    if not shutil.which("h2load"):
        missing("h2load, of nghttp2-client, is not installed")
    rows = re.findall(r"^\| (.+?) \| [\d,]+ \|", benchmark(corpus(), "grpc").stdout, re.M)
    assert rows == ["HTTP, binary tensors", "`ModelInfer`", "`ModelStreamInfer`"]


def test_servers_and_costly_requests_are_measured():
    if not shutil.which("h2load"):
        missing("h2load, of nghttp2-client, is not installed")
    corpus("models", "ad01_float.tflite")
    done = benchmark(corpus(), "serving/json", "limits/long_name")
    assert re.findall(r"^\| JSON \| `(.+?)`.*\dx", done.stdout, re.M) == ["serve", "create_app"]
    assert re.search(r"20 MB \| 400 .* ms", done.stdout)

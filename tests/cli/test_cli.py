import json
import os
import pickle
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ml_models, onnx_models, tflite_models
from support.decoders import write_decoder
from support.needs import ROOT
from support.serving import DIGITS, fenced, run_shell
from support.text_models import embedder_folder

import asyncnnfw
from asyncnnfw._cli import main

A, B = np.float32([[1, 2, 3, 4]]), np.float32([[10, 20, 30, 40]])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line among some models and inputs. Gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    Path("fan.tflite").write_bytes(tflite_models.fan_out())
    Path("quantized.tflite").write_bytes(tflite_models.quantized())
    Path("two.tflite").write_bytes(tflite_models.two_signatures())
    np.save("a.npy", A)
    np.save("b.npy", B)

    def run(line):
        try:
            status = main(shlex.split(line))
        except SystemExit as error:
            status = error.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def as_json(command):
    def run(line):
        status, out, err = command(f"{line} --json")
        assert status == 0, err
        return json.loads(out)

    return run


def test_devices_lists_what_the_library_finds(command, as_json):
    engines = [device.engine for device in asyncnnfw.devices()]
    assert [device["engine"] for device in as_json("devices")] == engines
    assert re.search(r"litert +cpu +yes", command("devices")[1])


def test_inspect_shows_quantization_signatures_and_the_batching_verdict(command, as_json):
    out = command("inspect quantized.tflite --no-batching")[1]
    assert re.search(r"output +y +int8 +\(1, 4\) +0.125 +5", out)
    assert re.search(r"Engine: litert\n.*\nBatching: off; \w", out)
    found = as_json("inspect two.tflite --engine onert --max-batch-size 4")
    assert (found["engine"], found["signatures"]) == ("onert", ["sub", "add"])
    verdict = {"enabled": True, "max_size": 4, "reason": None}
    assert found["batching"] == verdict | {
        "evidence": "proved",
        "max_seconds": None,
        "padding": None,
    }
    assert [(t["name"], t["shape"], t["dtype"]) for t in found["outputs"]] == [
        ("y", [1, 4], "float32")
    ]


@pytest.mark.parametrize("inputs", ["b.npy a.npy", "a=a.npy b=b.npy", "named.npz", "x=plain.npz"])
def test_run_takes_inputs_in_order_or_by_name(as_json, inputs):
    np.savez("named.npz", a=A, b=B)
    np.savez_compressed("x=plain.npz", B, A)
    assert as_json(f"run fan.tflite {inputs} -o out.npz")["difference"] == (B - A).tolist()
    with np.load("out.npz") as file:
        assert list(file) == ["sum", "difference", "product"]
        np.testing.assert_array_equal(file["product"], A * B, strict=True)


def test_session_flags_take_effect(command, as_json):
    assert command("run two.tflite a.npy b.npy --signature add --workers 1 -o y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), A + B)
    assert as_json("run quantized.tflite a.npy --float-io --device cpu") == {"y": (2 * A).tolist()}
    isolated = as_json("run quantized.tflite a.npy --float-io --isolation process")
    assert isolated == {"y": (2 * A).tolist()}


def test_names_stay_text(command):
    name = "[/b]:smile:\x1b[2J"
    nodes = [onnx_models.node("Neg", "x", output) for output in (name, "file")]
    model = onnx_models.build(nodes, {"x": [1, 4]}, {name: [1, 4], "file": [1, 4]})
    Path("odd.onnx").write_bytes(model)
    assert r"[/b]:smile:\x1b[2J" in command("run odd.onnx a.npy -o out.npz")[1]
    with np.load("out.npz") as file:
        assert list(file) == [name, "file"]


def test_bench_measures_each_number_of_callers_and_plots(as_json):
    found = as_json("bench fan.tflite --callers 1,8 --seconds 0.02 --plot curve.svg")
    assert [load["callers"] for load in found["loads"]] == [1, 8]
    assert all(0 < load["p50"] <= load["p99"] for load in found["loads"])
    assert found["input_shapes"] == {"b": [1, 4], "a": [1, 4]}
    assert 1 == found["loads"][0]["mean_batch_size"] <= found["loads"][1]["mean_batch_size"] <= 8
    assert "p99 latency" in Path("curve.svg").read_text()


def test_tune_names_no_winner_that_it_did_not_race_and_fits_the_terminal(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    status, out, _ = command("tune fan.tflite b.npy a.npy --budget 0.001 --max-batch-size 4")
    *tables, verdict = out.splitlines()
    assert status == 0 and "open_session" not in out
    assert re.search(r"inconclusive: only 1 of .* about \d+ seconds", verdict)
    assert max(map(len, tables)) <= 60 and re.search(r"Callers +Requests/s +p50 \(ms\)", tables[0])


def test_tune_gives_the_options_of_its_best_trial(command, as_json):
    found = as_json("tune fan.tflite b.npy a.npy --budget 0.5")
    kept = [trial for trial in found["trials"] if not trial["dropped"]]
    assert found["options"] == max(kept, key=lambda trial: trial["requests_per_second"])["options"]
    status, out, err = command("tune fan.tflite --engine onert --budget 0.2 --max-p99 1e-9")
    assert status == 1 and "engine='onert'" in out and "every set-up was dropped" in err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("bench fan.tflite --callers 1,0", 2, "from 1 up, got '0'"),
        ("bench fan.tflite --seconds nan", 2, "number of seconds"),
        ("inspect fan.tflite --engine-option bare", 2, "KEY=VALUE"),
        ("inspect absent.tflite", 1, "absent.tflite"),
        ("inspect fan.tflite --engine other", 1, "other"),
        ("inspect fan.tflite --no-batching --pad 0", 1, "rules out"),
        ("run fan.tflite a.npy", 1, "input"),
        ("run fan.tflite absent.npy", 1, "absent.npy"),
        ("run fan.tflite a=a.npy b.npy", 1, "name every input"),
        ("run fan.tflite a.npy b.npy -o out.npy", 1, "use .npz"),
        ("run fan.tflite a.npy b.npy -o out.txt", 1, "must end in"),
        ("bench fan.tflite a.npy --seconds 0", 1, "input"),
        ("bench fan.tflite --plot curve.doc", 1, "must end in"),
        ("serve fan.tflite fan=two.tflite --port 0", 1, "two models are named 'fan'"),
        ("serve a/b=fan.tflite --port 0", 1, "cannot name a model"),
        ("serve absent.tflite --port 0", 1, "absent.tflite"),
    ],
)
def test_an_error_is_one_line_and_a_status(command, line, status, message):
    got, out, err = command(line)
    assert (got, out) == (status, "")
    assert re.fullmatch(f"asyncnnfw: error: .*{re.escape(message)}.*\n", err)


def test_each_engines_reason_has_a_line(command):
    Path("bad.onnx").write_bytes(b"\x08\x08junk")
    status, _, err = command("inspect bad.onnx")
    assert status == 1
    assert re.fullmatch(r"asyncnnfw: error: no engine.*\n  onnxruntime: .+\n  openvino: .+\n", err)


def test_inputs_may_follow_flags_and_begin_with_a_tilde(as_json, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    line = "run fan.tflite --workers 1 a=~/a.npy --engine-option accept_mismatch=False b=b.npy"
    assert as_json(line)["sum"] == (A + B).tolist()
    assert as_json("bench fan.tflite --callers 1 --seconds 0 a.npy b.npy")["loads"]


@pytest.mark.parametrize("name", ["-", "a=-", "a=/dev/stdin"])
def test_an_input_can_be_piped_in(command, name):
    other = "b=b.npy" if "=" in name else "b.npy"
    line = [sys.executable, "-Pm", "asyncnnfw", "run", "--json", "fan.tflite", name, other]
    printed = subprocess.check_output(line, input=Path("a.npy").read_bytes())
    assert json.loads(printed)["sum"] == (A + B).tolist()


def test_inspect_names_dynamic_axes_and_leaves_out_empty_columns(command):
    Path("m.onnx").write_bytes(onnx_models.identity(shape=("batch", "length", None, 4)))
    out = command("inspect m.onnx")[1]
    assert out.count("(batch, length, None, 4)") == 2 and "Scale" not in out
    assert "Scale" in command("inspect quantized.tflite")[1]


def test_a_taken_port_is_one_line(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = command(f"serve fan.tflite --port {taken.getsockname()[1]}")
    assert (status, err.count("\n")) == (1, 1) and "already in use" in err


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_pickles_are_refused_unread(command):
    Path("raw.npy").write_bytes(pickle.dumps(Trap()))
    np.save("object.npy", np.array([Trap()]))
    np.savez("object.npz", x=np.array([Trap()]))
    for file in ("raw.npy", "object.npy", "object.npz"):
        status, _, err = command(f"run quantized.tflite {file}")
        assert status == 1 and "not a .npy or .npz of numbers" in err
    assert not Path("unpickled").exists()


def test_a_plain_install_has_the_command_and_names_the_extras_that_it_lacks():
    script = f"""
import sys
import asyncnnfw
assert not {{"rich", "argparse", "asyncnnfw.serve"}} & sys.modules.keys()
sys.modules.update(dict.fromkeys(["matplotlib", "msgspec", "starlette", "uvloop"]))
from asyncnnfw._cli import main
model = {str(DIGITS)!r}
assert main(["inspect", model]) == 0
assert main(["bench", model, "--plot=a.png"]) == main(["serve", model, "--port=0"]) == 1
"""
    done = subprocess.run([sys.executable, "-Pc", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"error: .* '(\w+)' extra", done.stderr) == ["plot", "serve"]


@pytest.mark.parametrize(
    ("page", "shown"),
    [
        ("cli", "open_session("),
        ("operating", "queue_time"),
        ("serving", "The digit is"),
        ("chat", "mood="),
    ],
)
def test_the_commands_in_the_docs_run(page, shown, tmp_path):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    script = "".join(
        code if language == "sh" else f"python - <<'END'\n{code}END\n"
        for language, code in fenced(text)
    )
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    write_decoder(tmp_path / "smollm2", says="of course, the sky is blue" * 4)
    assert shown in run_shell(script, tmp_path)


def test_quantize_writes_a_model_and_reports_on_it(command, as_json):
    Path("dense.onnx").write_bytes(onnx_models.dense(4))
    status, out, _ = command("quantize dense.onnx a.npy -o small.onnx b.npy")
    assert status == 0 and f"{Path('small.onnx').stat().st_size:,} bytes" in out
    assert re.search(r"y +\d\.\d\d%", out)
    report = as_json("quantize dense.onnx a.npy -o small.onnx")
    assert report["errors"] == {"y": report["error"]} and 0 < report["error"] < 0.05
    np.save("wide.npy", np.ones((1, 5)))
    status, _, error = command("quantize dense.onnx a.npy wide.npy -o other.onnx")
    assert status == 1 and "example 1" in error and not Path("other.onnx").exists()


def test_text_and_maps_go_through_files_with_no_pickle(command, as_json):
    Path("people.onnx").write_bytes(ml_models.classifier())
    np.savez("in.npz", city=[["Köln"], ["Rome"]], age=[[1.0], [2.0]])
    printed = as_json("run people.onnx in.npz -o out.npz")
    with np.load("out.npz") as saved:
        assert saved["label"].tolist() == printed["label"]
        assert list(map(json.loads, saved["scores"])) == printed["scores"]
    assert printed["label"][0] in command("run people.onnx in.npz")[1]


def test_outputs_and_shapes_can_be_chosen(command, as_json):
    flags = "--select-output product --select-output sum --input-shape a=n,1..3 --input-shape b=n,2"
    found = as_json(f"inspect fan.tflite {flags}")
    assert [tensor["name"] for tensor in found["outputs"]] == ["product", "sum"]
    assert [tensor["shape"] for tensor in found["inputs"]] == [[None, 2], [None, None]]
    assert "from 1 to 3" in command("run fan.tflite a.npy b.npy --input-shape a=1,1..3")[2]
    assert "expected such as" in command("inspect fan.tflite --input-shape a=1x4")[2]


def test_inspect_gives_the_evidence_or_the_reason(command, as_json):
    nodes = [onnx_models.node("Softmax", "x", "y", axis=0)]
    Path("mixing.onnx").write_bytes(onnx_models.build(nodes, {"x": ["n", 4]}, {"y": ["n", 4]}))
    Path("dense.onnx").write_bytes(onnx_models.dense())
    assert "proved" in command("inspect dense.onnx")[1]
    assert "Softmax ('y') normalizes across the rows" in command("inspect mixing.onnx")[1]
    assert as_json("inspect mixing.onnx")["batching"]["evidence"] is None


def test_an_example_lets_a_model_with_a_scalar_batch(as_json):
    nodes, inputs = [onnx_models.node("Mul", "x gain", "y")], {"x": ["n", 4], "gain": []}
    Path("gain.onnx").write_bytes(onnx_models.build(nodes, inputs, {"y": ["n", 4]}))
    np.savez("example.npz", x=A, gain=np.float32(2))
    assert "example" in as_json("inspect gain.onnx")["batching"]["reason"]
    assert as_json("inspect gain.onnx --example example.npz")["batching"]["evidence"] == "proved"


def test_axis_says_where_the_rows_are(as_json):
    nodes, shape = [onnx_models.node("Softmax", "x", "y", axis=0)], ["batch", "columns"]
    Path("columns.onnx").write_bytes(onnx_models.build(nodes, {"x": shape}, {"y": shape}))
    assert not as_json("inspect columns.onnx")["batching"]["enabled"]
    assert as_json("inspect columns.onnx --axis x=1")["batching"]["evidence"] == "proved"


def test_inspect_names_the_axes_of_a_hugging_face_folder(tmp_path, capfd):
    assert main(["inspect", str(embedder_folder(tmp_path))]) == 0
    assert re.search(r"input_ids +int64 +\(batch, sequence\)", capfd.readouterr().out)

"""`asyncnnfw serve --config` as its operator sees it: the start, reloads and metrics."""

import hashlib
import io
import itertools
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from support import onnx_models
from support.crashes import DEADLY, fragile, worker_processes
from support.needs import ROOT
from support.serving import DIGITS, fenced, held_out, reload, server, tensor, wait_until

X = np.ones((1, 16), np.float32)
VECTOR = '[{ name = "x", datatype = "FP32", shape = [-1, -1] }]'
FUNCTION = f'[functions.f]\ncall = "service:f"\ninputs = {VECTOR}\noutputs = {VECTOR}\n'


def tables(*names, **options):
    lines = "".join(f"{key} = {value}\n" for key, value in options.items())
    return "".join(f'[models.{name}]\npath = "{name}.onnx"\n{lines}' for name in names)


def infer(client, model, x=X):
    return client.post(f"/v2/models/{model}/infer", json={"inputs": [tensor("x", x)]})


def result(client, model):
    return infer(client, model).raise_for_status().json()["outputs"][0]["data"]


def hashes(client, model):
    return client.get(f"/v2/models/{model}").raise_for_status().json()["parameters"]


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def samples(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (sample.name.removeprefix("asyncnnfw_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_it_is_live_while_models_load_and_ready_once_they_have(tmp_path):
    (tmp_path / "service.py").write_text("input()\nasync def f(inputs, models): return inputs")
    (tmp_path / "server.toml").write_text(FUNCTION)
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-Pm", "asyncnnfw", "serve", DIGITS, "--config=server.toml"]
    command.append(f"--port={url.rpartition(':')[2]}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def digits_are_ready():
        assert process.poll() is None
        with suppress(httpx.ConnectError):
            return client.get("/v2/models/digits/ready").is_success

    with (
        subprocess.Popen(command, cwd=tmp_path, **pipes) as process,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as client,
    ):
        try:
            wait_until(digits_are_ready)
            paths = "health/live", "health/ready", "models/f/ready", "models/f"
            assert [client.get(f"/v2/{path}").status_code for path in paths] == [200, 503, 503, 503]
            assert "still loading" in infer(client, "f").text
            print(file=process.stdin, flush=True)
            first, digits, function = itertools.islice(process.stdout, 3)
            assert [client.get(f"/v2/{path}").status_code for path in paths] == [200] * 4
        finally:
            process.terminate()
    assert (first, function) == (f"Serving digits, f at {url}\n", "f: a function\n")
    assert digits.startswith("digits: litert on cpu, in a worker process; batching: up to ")
    assert process.returncode == 0


def test_endless_requests_are_ended_and_a_stored_config_still_opens(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.onnx").write_bytes(onnx_models.slow())
    old = tables("b", isolation='"thread"', engine_options="{ preflight = false }")
    (config := tmp_path / "server.toml").write_text(tables("a", max_run_seconds=1) + old)
    with server("--config", config) as (_, client), ThreadPoolExecutor() as callers:
        requests = [np.float32([[turns]]) for turns in (1e12, 2e12, -1)]
        *endless, quick = callers.map(lambda x: infer(client, "a", x), requests)
        assert all(r.status_code == 500 and "max_run_seconds" in r.text for r in endless)
        assert quick.is_success and infer(client, "b", requests[2]).is_success


def test_sighup_loads_only_what_changed_and_follows_the_file(tmp_path):
    a, b, c, config = (tmp_path / name for name in ("a.onnx", "b.onnx", "c.onnx", "server.toml"))
    a.write_bytes(onnx_models.dense(seed=0))
    for seed in 0, 1:
        model = onnx_models.save_apart(onnx_models.dense(seed=seed), tmp_path / str(seed))
    shutil.copy(model, b)
    shutil.copy(model.with_suffix(".onnx_data"), tmp_path)
    config.write_text(tables("a", "b"))
    with server("--config", config) as (process, client):
        workers, first, second = worker_processes(process.pid), *map(result, [client] * 2, "ab")
        assert hashes(client, "a") == {"sha256": sha256(a)}
        a.touch()
        assert reload(process) == ["The reload is over: 0 changed, 0 failed"]
        assert worker_processes(process.pid) == workers

        live = hashes(client, "b")
        weights = shutil.copy(tmp_path / "0" / "model.onnx_data", tmp_path)
        a.write_bytes(onnx_models.dense(width=8))
        refusal, *rest = reload(process)
        assert "a keeps its old model" in refusal and "[models.a] path: reload needs" in refusal
        assert rest == ["Reloaded b", "The reload is over: 1 changed, 1 failed"]
        assert hashes(client, "a") != {"sha256": sha256(a)}
        assert hashes(client, "b") == live | {"weights_sha256": sha256(tmp_path / weights)}
        assert result(client, "a") == first and result(client, "b") != second

        config.write_text(tables("a", wrokers=1))
        assert "[models.a] wrokers" in reload(process)[0] and infer(client, "b").is_success

        config.write_text(tables("a", workers=1) + tables("c"))
        lines = reload(process)
        assert lines[0] == "Reloaded a" and "c is not added" in lines[1] and lines[2] == "Removed b"
        assert hashes(client, "a") == {"sha256": sha256(a)}
        assert [infer(client, name).status_code for name in "abc"] == [400, 404, 404]
        assert client.get("/v2/health/ready").is_success

        c.write_bytes(onnx_models.dense(seed=1))
        assert reload(process)[0] == "Added c" and result(client, "c") == second
        wait_until(lambda: len(worker_processes(process.pid)) == 2)
        counts = {key[1:]: n for key, n in samples(client).items() if key[0] == "reloads_total"}
    outcomes = [(name, "failed") for name in ("", "a", "c")] + [(n, "completed") for n in "abc"]
    assert counts == dict.fromkeys(outcomes, 1)


HOLDING = """
import asyncio, pathlib

async def f(inputs, models):
    session, folder = models["a"], pathlib.Path(__file__).parent
    (folder / "begun").touch()
    while not (folder / "go").exists():
        await asyncio.sleep(0.01)
    return {"x": FACTOR * (await session.run(inputs))[0]}

FACTOR = 1
"""


def test_a_call_under_way_keeps_its_code_and_its_session_through_a_reload(tmp_path):
    (tmp_path / "a.onnx").write_bytes(onnx_models.identity(shape=("n", 16)))
    (code := tmp_path / "service.py").write_text(HOLDING)
    (config := tmp_path / "server.toml").write_text(FUNCTION + tables("a"))
    with server("--config", config) as (process, client), ThreadPoolExecutor(1) as thread:
        try:
            held = thread.submit(result, client, "f")
            wait_until((tmp_path / "begun").exists)
            code.write_text(HOLDING.replace("= 1", "= 2"))
            config.write_text(FUNCTION + tables("a", workers=1))
            assert reload(process)[:2] == ["Reloaded a", "Reloaded f"]
        finally:
            (tmp_path / "go").touch()
        assert (held.result()[0], result(client, "f")[0]) == (1, 2)
        wait_until(lambda: len(worker_processes(process.pid)) == 1)

        live = hashes(client, "f")
        assert live == {"sha256": sha256(code)}
        code.write_text("FACTOR = 3\nraise OSError")
        assert "f keeps its old model" in reload(process)[0]
        assert (result(client, "f")[0], hashes(client, "f")) == (2, live)


def test_a_crash_fails_one_request_by_default_and_metrics_count_every_status(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(fragile())
    with server(path, DIGITS) as (_, client):
        statuses = [infer(client, "m", x).status_code for x in (DEADLY, X[:, :1], X)]
        assert statuses == [500, 200, 400]
        assert infer(client, "secret").status_code == client.get("/secret").status_code == 404
        found = samples(client)
    assert "secret" not in str(found)
    responses = {key[1:]: n for key, n in found.items() if key[0] == "responses_total"}
    assert responses == {("", "http", "404"): 2} | {
        ("m", "http", status): 1 for status in ("200", "400", "500")
    }
    assert found["request_duration_seconds_count", "m", "http"] == 3
    assert found["request_duration_seconds_sum", "m", "http"] > 0 < found["crashes_total", "m"]
    assert [found["batching_enabled", "cpu", name] for name in ("m", "digits")] == [0, 1]
    assert found["reloads_total", "m", "failed"] == found["reloads_total", "", "failed"] == 0
    assert found["process_resident_memory_bytes",] > 0 < found["process_cpu_seconds_total",]


def test_the_function_in_the_docs_names_the_digit_in_a_jpeg(tmp_path):
    section = (ROOT / "docs" / "operating.md").read_text().split("## Functions")[1]
    (tmp_path / "server.toml").write_text(re.search("```toml(.*?)```", section, re.S)[1])
    (tmp_path / "service.py").write_text(fenced(section)[0][1])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    images, labels = held_out()
    pixels = images[labels.tolist().index(4)].reshape(8, 8)
    Image.fromarray(np.uint8(pixels * 255)).save(jpeg := io.BytesIO(), "JPEG", quality=95)
    with server("--config", tmp_path / "server.toml") as (_, client):
        path, bare = "/v2/models/read_digit/infer", {"Inference-Header-Content-Length": "0"}
        assert client.post(path, content=jpeg.getvalue(), headers=bare).content.endswith(b"four")
        assert client.post(path, content=b"text", headers=bare).status_code == 400


def test_sighup_outlives_the_working_directory(tmp_path, monkeypatch):
    (folder := tmp_path / "release").mkdir()
    (folder / "a.onnx").write_bytes(onnx_models.dense())
    monkeypatch.chdir(folder)
    with server("a.onnx") as (process, client):
        monkeypatch.undo()
        shutil.rmtree(folder)
        assert "a keeps its old model" in reload(process)[0] and infer(client, "a").is_success


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_it_goes_on_when_nobody_reads_what_it_says(flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-Pm", "asyncnnfw", "serve", DIGITS, f"--port={port}", *flags]

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/v2/health/ready", trust_env=False).is_success

    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.close()  # As `head -1` does, once it has the URL.
            wait_until(is_ready)
            assert is_ready()
        finally:
            process.terminate()
    assert process.returncode == 0


def test_a_reload_can_be_reported_to_a_closed_pipe(tmp_path):
    (path := tmp_path / "a.onnx").write_bytes(onnx_models.dense(seed=0))
    with server(path) as (process, client):
        process.stderr.close()
        for seed in 1, 2:
            path.write_bytes(onnx_models.dense(seed=seed))
            process.send_signal(signal.SIGHUP)
            wait_until(lambda: hashes(client, "a") == {"sha256": sha256(path)})
        process.terminate()
        assert process.wait() == 0

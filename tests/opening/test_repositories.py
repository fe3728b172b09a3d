"""`hf://` names and Hugging Face folders, against a hub of our own on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import onnx_models, tflite_models
from support.checkpoints import write_checkpoint
from support.decoders import write_decoder
from support.needs import installed

from asyncnnfw import InputError, ModelError, export, sync

MAIN, OLD = "a" * 40, "b" * 40
OPEN = """
import asyncio, os, sys, asyncnnfw

async def show(name):
    async with getattr(asyncnnfw, os.environ.get("OPENER", "open_session"))(name) as session:
        print(getattr(session, "max_length", None) or session.inputs[0].shape[1])

for name in sys.argv[1:]:
    try:
        asyncio.run(show(name))
    except asyncnnfw.ModelError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["Authorization"]))
        commit = OLD if "/old" in self.path or OLD in self.path else MAIN
        files, name = self.server.commits[commit], self.path.split("/", 5)[-1]
        listing = {"id": "us/model", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        body = json.dumps(listing).encode() if self.path.startswith("/api/") else files.get(name)
        found = body is not None and "/us/model" in self.path
        self.send_response(200 if found else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body) if found else 0))
        self.end_headers()
        self.wfile.write(body if found and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    installed("huggingface_hub")
    apart = onnx_models.save_apart(onnx_models.dense(32), tmp_path / "apart").parent
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, server.commits = [], {OLD: {"model.tflite": tflite_models.dense(8)}}
    server.commits[MAIN] = {f"onnx/{file.name}": file.read_bytes() for file in apart.iterdir()}
    server.commits[MAIN] |= {"onnx/small.onnx": onnx_models.dense(4), "other.bin": b"unwanted"}

    def open_all(*names, program=OPEN, **more):
        environment = {key: value for key, value in os.environ.items() if "HF_" not in key}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", **more}
        environment |= {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-P", "-c", program, *names]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    server.open = open_all
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_name_fetches_only_what_it_needs_and_only_once(hub):
    names = "hf://us/model", "hf://us/model/onnx/small.onnx", "hf://us/model@old"
    assert hub.open(*names, HF_TOKEN="secret") == ["32", "4", "8"]
    assert not any("other.bin" in path for path, _ in hub.asked)
    assert {token for path, token in hub.asked if "us/model" in path} == {"Bearer secret"}
    hub.asked.clear()
    assert hub.open(*names) == ["32", "4", "8"] and not hub.asked


def files_of(folder, prefix=""):
    return {prefix + file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_generator_takes_a_ready_decoder_from_any_folder_of_a_repository(hub, tmp_path):
    files = files_of(write_decoder(tmp_path / "top", "plain", context=50))
    files["onnx/model.onnx"] = files["onnx/other.onnx"] = files.pop("model.onnx")
    files |= files_of(write_decoder(tmp_path / "inner", context=60), "cpu/int4/")
    hub.commits[MAIN] = files | {"model.safetensors": b"unwanted"}
    names = "hf://us/model", "hf://us/model/cpu/int4", "hf://us/model/onnx/other.onnx"
    assert hub.open(*names, OPENER="open_generator") == ["50", "60", "50"]
    assert not any("safetensors" in path for path, _ in hub.asked)
    hub.asked.clear()
    assert hub.open(*names, OPENER="open_generator") == ["50", "60", "50"] and not hub.asked


def test_the_server_takes_a_name_for_a_generator_if_its_files_say_so(hub, tmp_path):
    hub.commits[MAIN] |= files_of(write_decoder(tmp_path / "chat"), "chat/")
    program = (
        "import sys; from asyncnnfw.serve._sources import is_generator_folder\n"
        "print(*map(is_generator_folder, sys.argv[1:]))"
    )
    names = "hf://us/model/chat", "hf://us/model", "hf://us/nothing"
    assert hub.open(*names, program=program) == ["True False False"]


@pytest.mark.timeout(600)
def test_a_generator_exports_the_weights_that_are_named_and_asks_for_nothing_else(hub, tmp_path):
    installed("onnxruntime_genai")
    write_checkpoint(tmp_path / "model", "Llama")
    unwanted = dict.fromkeys(["onnx/model.onnx", "own.py", "pytorch_model.bin"], b"unwanted")
    hub.commits[MAIN] = (wanted := files_of(tmp_path / "model")) | unwanted
    name = "hf://us/model/model.safetensors"
    assert hub.open(name, OPENER="open_generator") == ["256"]
    assert {path.split("/", 5)[-1] for path, _ in hub.asked if "/resolve/" in path} == set(wanted)
    hub.asked.clear()
    assert hub.open(name, OPENER="open_generator") == ["256"] and not hub.asked


def test_offline_it_opens_what_the_hubs_cache_has(hub, tmp_path):
    hub.open("hf://us/model")
    hub.asked.clear()
    offline = {"HF_HUB_OFFLINE": "1", "ASYNCNNFW_CACHE": str(tmp_path / "empty")}
    found, lacking = hub.open("hf://us/model", "hf://us/model@old", **offline)
    assert found == "32" and "cannot fetch 'hf://us/model@old'" in lacking and not hub.asked


def test_what_the_hub_lacks_is_named(hub):
    repository, file = hub.open("hf://us/nothing", "hf://us/model/large.onnx")
    assert "cannot fetch 'hf://us/nothing'" in repository and "404" in repository
    assert "no file 'large.onnx'" in file and "onnx/small.onnx" in file


def test_a_bare_name_is_shown_its_hub_form(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match=r"write 'hf://Qwen/Qwen2\.5-0\.5B'"):
        sync.open_session("Qwen/Qwen2.5-0.5B")
    with pytest.raises(ModelError, match=r"No such file or directory$"):
        sync.open_session("models/mine.onnx")
    with pytest.raises(InputError, match="hf://owner/name"):
        sync.open_session("hf://name")


def test_a_folder_opens_its_own_file_unless_that_may_be_another_form(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin").write_bytes(b"never unpickled")
    with pytest.raises(ModelError, match="no safetensors; load the module yourself"):
        sync.open_session(tmp_path)
    (tmp_path / "only.onnx").write_bytes(onnx_models.dense(4))
    with sync.open_session(tmp_path) as session:
        assert session.inputs[0].shape == (None, 4)
    (tmp_path / "model.safetensors").write_bytes(b"newer weights")
    monkeypatch.setattr(
        "asyncnnfw._opening.repositories._exported", lambda *_: onnx_models.dense(8)
    )
    with sync.open_session(tmp_path) as session:
        assert session.inputs[0].shape == (None, 8)


def test_offline_an_embedder_does_not_guess_that_it_has_no_modules(hub, tmp_path):
    hub.open("hf://us/model")
    offline = {"HF_HUB_OFFLINE": "1", "ASYNCNNFW_CACHE": str(tmp_path / "empty")}
    shutil.rmtree(tmp_path / "hub/hub/models--us--model/trees", ignore_errors=True)
    (said,) = hub.open("hf://us/model", OPENER="open_embedder", **offline)
    assert "does not say whether it has modules.json" in said


@pytest.mark.asyncio
async def test_one_export_never_replaces_anothers_weights(tmp_path):
    for seed in 0, 1:
        onnx_models.save_apart(onnx_models.dense(32, seed=seed), tmp_path / f"{seed}")
        (tmp_path / f"{seed}/config.json").write_text("{}")
    for name in "a.onnx", "b.onnx":
        await export(tmp_path / "0", tmp_path / name)
    with pytest.raises(InputError, match="a folder of its own"):
        await export(tmp_path / "1", tmp_path / "c.onnx")

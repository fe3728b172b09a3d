"""`make corpus` against a server on loopback, and what the tests do without a corpus."""

import hashlib
import http.server
import io
import os
import re
import subprocess
import sys
import threading
import tomllib
import zipfile

import pytest
from support import needs
from support.corpus import MANIFEST

MODEL = b"weights" * 1000
DIGEST = hashlib.sha256(MODEL).hexdigest()
WHEEL = "zoo-1.0-py3-none-any.whl"


def wheel():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("zoo/model.bin", MODEL)
        archive.writestr("zoo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        metadata = "Metadata-Version: 2.1\nName: zoo\nVersion: 1.0\n"
        archive.writestr("zoo-1.0.dist-info/METADATA", metadata)
    return data.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        bodies = {"/model": MODEL, "/cut": MODEL, "/other": b"other", f"/{WHEEL}": wheel()}
        if self.path not in bodies:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", len(bodies[self.path]))
        self.end_headers()
        self.wfile.write(bodies[self.path][: 100 if self.path == "/cut" else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def make_corpus(server, tmp_path):
    """Takes each file's URL path or (wheel, member). Gives the process, and the files left."""
    address, corpus = f"http://127.0.0.1:{server.server_port}", tmp_path / "corpus"
    manifest = tmp_path / "manifest.toml"
    environment = {"PATH": os.environ["PATH"], "ASYNCNNFW_CORPUS": str(corpus), "no_proxy": "*"}
    environment |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{address}/{WHEEL}"}

    def entry(name, source):
        if isinstance(source, str):
            where = f'url = "{address}{source}"'
        else:
            where = 'wheel = "{}"\nmember = "{}"'.format(*source)
        return f'["{name}"]\n{where}\nsha256 = "{DIGEST}"\nlicense = "MIT"\n'

    def run(sources):
        manifest.write_text("".join(entry(*item) for item in sources.items()))
        command = ["make", "corpus", f"python={sys.executable}", f"ARGS=--manifest={manifest}"]
        done = subprocess.run(
            command, cwd=needs.ROOT, env=environment, capture_output=True, text=True
        )
        assert "Traceback" not in done.stderr
        files = [path for path in corpus.rglob("*") if path.is_file()]
        return done, {str(path.relative_to(corpus)): path.read_bytes() for path in files}

    return run


def test_only_missing_or_damaged_files_are_downloaded(make_corpus, server, tmp_path):
    sources = {"models/a": "/model", "models/b/c": "/model", "raw/d": ("zoo==1.0", "zoo/model.bin")}
    done, files = make_corpus(sources)
    assert (done.returncode, files) == (0, dict.fromkeys(sources, MODEL)), done.stderr

    server.asked.clear()
    (tmp_path / "corpus" / "models" / "a").write_bytes(MODEL[:-1])
    done, files = make_corpus(sources)
    assert (done.returncode, files, server.asked) == (0, dict.fromkeys(sources, MODEL), ["/model"])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("/other", f"expected SHA-256 {DIGEST}, got "),
        ("/cut", "IncompleteRead"),
        ("/absent", "404"),
        (("zoo==2.0", "zoo/model.bin"), "No matching distribution"),
        (("zoo==1.0", "zoo/absent.bin"), "zoo/absent.bin"),
    ],
)
def test_a_bad_download_leaves_nothing_and_the_others_go_on(make_corpus, source, words):
    done, files = make_corpus({"models/bad": source, "models/good": "/model"})
    assert done.returncode and files == {"models/good": MODEL}
    assert re.search(f"^models/bad: .*{words}", done.stderr, re.MULTILINE)


def test_the_manifest_pins_each_file_and_names_its_licence():
    for entry in tomllib.loads(MANIFEST.read_text()).values():
        assert re.fullmatch("[0-9a-f]{64}", entry["sha256"]) and entry["license"]
        pinned = r"https://.+/[0-9a-f]{40}/.+|[\w-]+==[\d.]+"
        assert re.fullmatch(pinned, entry.get("url") or entry["wheel"])


def test_the_manifest_describes_the_corpus():
    entries = tomllib.loads(MANIFEST.read_text())
    found = {name: hashlib.sha256(needs.corpus(name).read_bytes()).hexdigest() for name in entries}
    assert found == {name: entry["sha256"] for name, entry in entries.items()}


@pytest.mark.parametrize(
    ("ci", "beside", "outcome"),
    [("true", True, pytest.fail), ("true", False, pytest.skip), ("", True, pytest.skip)],
)
def test_a_missing_file_fails_only_in_ci_beside_a_corpus(
    monkeypatch, tmp_path, ci, beside, outcome
):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(needs, "CORPUS", tmp_path)
    monkeypatch.setattr(needs, "BESIDE", tmp_path if beside else tmp_path / "absent")
    for need in lambda: needs.corpus("models", "mnist.onnx"), lambda: needs.corpus_cases("mnist"):
        with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as raised:
            need()
        assert raised.type is outcome.Exception

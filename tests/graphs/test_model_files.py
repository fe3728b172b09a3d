import gzip
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.needs import ROOT, corpus

from asyncnnfw import InputError, ModelError
from asyncnnfw._models.source import read_model

TFLITE = (ROOT / "examples/digits/digits.tflite").read_bytes()
IR = b'<?xml version="1.0"?>\n<!-- exported -->\n<net name="m" version="11"></net>'


def contents(source):
    return os.pread(source.blob.fileno(), source.blob.size, 0)


def package(folder, manifest=b'{"models": ["m.tflite"], "model-types": ["tflite"]}'):
    (folder / "metadata").mkdir()
    (folder / "metadata/MANIFEST").write_bytes(manifest)
    (folder / "m.tflite").write_bytes(TFLITE)
    return folder


@pytest.mark.parametrize(
    ("name", "data", "format"),
    [
        ("mon modèle.TFLITE", TFLITE, "tflite"),
        ("misnamed.onnx", TFLITE, "tflite"),
        ("no extension", TFLITE, "tflite"),
        ("m.Onnx", b"\x3a\x00", "onnx"),
        ("m.XML", b"\xef\xbb\xbf" + IR, "ir"),
    ],
)
def test_content_decides_the_format_before_the_extension(tmp_path, name, data, format):
    (tmp_path / name).write_bytes(data)
    assert read_model(tmp_path / name).format == format


@pytest.mark.parametrize("name", ["mnist.onnx", "silero_vad.onnx", "test_onnx.circle"])
def test_bytes_show_their_format(name):
    source = read_model(corpus("models", name).read_bytes())
    assert (source.format, source.path) == (name.split(".")[1], "")


@pytest.mark.parametrize(
    "form", [bytearray, memoryview, lambda data: np.frombuffer(data, np.uint8).repeat(2)[::2]]
)
def test_any_bytes_like_object_is_a_model(form):
    assert contents(read_model(form(TFLITE))) == TFLITE


def test_a_link_is_followed_and_a_later_change_to_the_file_is_not_seen(tmp_path, monkeypatch):
    (tmp_path / "0a1b").write_bytes(TFLITE)
    (tmp_path / "m.tflite").symlink_to("0a1b")
    monkeypatch.chdir(tmp_path)
    source = read_model("m.tflite")
    (tmp_path / "0a1b").write_bytes(b"")
    assert (source.path, contents(source)) == ("", TFLITE)


@pytest.mark.parametrize("extension", [".tflite", ".circle", ".onnx", ".xml"])
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "HTML"),
        (b'<?xml version="1.0"?><Error>AccessDenied</Error>', "XML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS"),
        (gzip.compress(b"model", mtime=0), "archive"),
    ],
)
def test_a_common_mistake_is_named(tmp_path, extension, data, cause):
    path = tmp_path / f"m{extension}"
    path.write_bytes(data)
    for model in path, data:
        with pytest.raises(ModelError, match=cause):
            read_model(model)


def test_a_file_that_lost_its_identifier_is_corrupt(tmp_path):
    (tmp_path / "m.tflite").write_bytes(TFLITE[:6])
    with pytest.raises(ModelError, match=r"m\.tflite' is not a TFLite model"):
        read_model(tmp_path / "m.tflite")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.symlink_to(path), "symbolic links"),
        (os.mkfifo, "not a regular file"),
        (Path.mkdir, "no metadata/MANIFEST"),
    ],
)
def test_a_path_that_holds_no_model_is_named(tmp_path, make, cause):
    make(tmp_path / "m.tflite")
    with pytest.raises(ModelError, match=cause):
        read_model(tmp_path / "m.tflite")


@pytest.mark.parametrize("path", ["a\0b", "x" * 300])
def test_an_impossible_path_cannot_be_read(path):
    with pytest.raises(ModelError, match="cannot read"):
        read_model(path)


def test_another_kind_of_object_is_no_model():
    with pytest.raises(InputError, match="path or the file's bytes, got int"):
        read_model(3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_package_saved_on_windows_is_normalised(tmp_path, encoding):
    manifest = '{\r\n"models": ["É.TFLITE"], "model-types": ["TFLITE"], "configs": ["c"]}\r\n'
    package(tmp_path, manifest.encode(encoding))
    (tmp_path / "m.tflite").rename(tmp_path / "É.TFLITE")
    (tmp_path / "metadata/c").write_bytes(b"\xef\xbb\xbfBACKENDS=cpu\r\n")
    source = read_model(tmp_path)
    copy = Path(source.path)
    manifest = json.loads((copy / "metadata/MANIFEST").read_text("ascii"))
    assert (source.format, manifest["model-types"]) == ("nnpackage", ["tflite"])
    assert (copy / manifest["models"][0]).read_bytes() == contents(source) == TFLITE
    assert (copy / "metadata" / manifest["configs"][0]).read_bytes() == b"BACKENDS=cpu\n"


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (b'{"models": ', "not valid JSON"),
        (b"[]", "names no model"),
        (b'{"models": "m.tflite"}', "list of file names"),
        (b'{"models": ["m.tflite", "absent.tflite"]}', "cannot read 'absent.tflite' in"),
        (b'{"models": ["metadata/MANIFEST"]}', "is not a TFLite"),
    ],
)
def test_a_bad_manifest_is_named(tmp_path, manifest, cause):
    with pytest.raises(ModelError, match=cause):
        read_model(package(tmp_path, manifest))


def test_the_copy_of_a_package_goes_with_its_source(tmp_path):
    source = read_model(package(tmp_path))
    copy = Path(source.path)
    assert copy.is_dir()
    del source
    assert not copy.exists()


def test_the_copy_of_a_package_goes_at_exit_but_not_with_a_forked_child(tmp_path):
    program = """if True:
        import os, sys
        from asyncnnfw._models.source import read_model
        source = read_model(sys.argv[1])
        if os.fork():
            os.wait()
            print(os.path.isdir(source.path), source.path)
    """
    output = subprocess.check_output([sys.executable, "-c", program, package(tmp_path)], text=True)
    survived, copy = output.split()
    assert survived == "True"
    assert not Path(copy).exists()


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (b"\x02\0\0\0\0\0\0\0" + b'{"', "safetensors.torch.load_file('m')"),
        (b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "torch.load('m')"),
        (b"PK\x03\x04" + bytes(26) + b"metadata.json", "keras.saving.load_model('m')"),
        (pickle.dumps({}), "joblib.load('m')"),
    ],
)
def test_a_librarys_own_file_gets_the_two_lines_that_load_it(tmp_path, monkeypatch, data, line):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").write_bytes(data)
    with pytest.raises(ModelError) as caught:
        read_model("m")
    _, load, opening = str(caught.value).splitlines()
    assert line in load and "open_session(model" in opening

"""A reload copies no file that is unchanged, and reports the hashes of the model that is live."""

import hashlib
import shutil
from contextlib import asynccontextmanager

import numpy as np
import pytest
from support import onert_models, onnx_models, tflite_models
from support.decoders import write_decoder
from support.needs import installed

from asyncnnfw import ModelError, compile_model, open_session
from asyncnnfw.serve import _loader, _sources
from asyncnnfw.serve._repository import Repository
from asyncnnfw.serve._specs import GeneratorSpec, SessionSpec

pytestmark = pytest.mark.asyncio
X = np.ones((1, 16), np.float32)


def one_file(folder):
    (path := folder / "a.onnx").write_bytes(onnx_models.dense())
    return SessionSpec("", {}, path, {}), [path]


def weights_apart(folder):
    path = onnx_models.save_apart(onnx_models.dense(), folder / "a")
    return SessionSpec("", {}, path, {}), [path, path.with_suffix(".onnx_data")]


def nnpackage(folder):
    installed("onert")
    path = onert_models.package(folder / "a", tflite_models.dense(), config="NUM_THREADS=1\n")
    return SessionSpec("", {}, path, {}), [path / "0.tflite", *path.glob("metadata/*")]


def generator(folder):
    path = write_decoder(folder / "a")
    return GeneratorSpec("", {}, path, {}), [path / "model.onnx", path / "chat_template.jinja"]


@asynccontextmanager
async def serving(spec):
    """Yields the repository, and a function that reloads and returns the changes."""
    repository = Repository(served := {})
    async with _loader.open_loader(repository, served) as loader:
        await loader.start({"a": spec})
        yield repository, lambda: loader.update({"a": spec}, lambda _: None)


def after(monkeypatch, module, name, action):
    """Runs the action after the next call of that function."""
    original = getattr(module, name)

    def call(*arguments, **options):
        monkeypatch.setattr(module, name, original)
        result = original(*arguments, **options)
        action()
        return result

    monkeypatch.setattr(module, name, call)


@pytest.mark.parametrize("write", [one_file, weights_apart, nnpackage, generator])
async def test_files_are_copied_only_if_one_has_changed(write, tmp_path, monkeypatch):
    def refuse(*_):
        raise ModelError("copied")

    spec, files = write(tmp_path)
    async with serving(spec) as (_, reload):
        for name in "read_model", "private_copy":
            monkeypatch.setattr(_sources, name, refuse)
        for file in files:
            file.write_bytes((data := file.read_bytes()) + b" ")
            assert [str(change.error)[:6] for change in await reload()] == ["copied"]
            file.write_bytes(data)
            assert await reload() == []


async def test_the_hash_is_the_live_models_if_its_file_is_replaced_in_a_load(tmp_path, monkeypatch):
    async def check_live(seed):
        model = onnx_models.dense(seed=seed)
        assert repository.parameters("a") == {"sha256": hashlib.sha256(model).hexdigest()}
        async with open_session(model) as expected:
            assert np.allclose((await repository.served["a"].run(X))[0], (await expected.run(X))[0])

    def replace_in_next_load(seed):
        model = onnx_models.dense(seed=seed)
        after(monkeypatch, _sources, "read_model", lambda: spec.path.write_bytes(model))

    spec, _ = one_file(tmp_path)
    replace_in_next_load(1)
    async with serving(spec) as (repository, reload):
        await check_live(0)
        replace_in_next_load(2)
        for seed in 1, 2:
            assert await reload() == [("a", "Reloaded", None)]
            await check_live(seed)


async def test_a_generator_that_changes_in_a_load_is_refused(tmp_path, monkeypatch):
    spec, (_, template) = generator(tmp_path)
    async with serving(spec) as (repository, reload):
        live = repository.parameters("a")
        template.unlink()
        after(monkeypatch, _loader, "open_generator", lambda: template.write_text("new"))
        (change,) = await reload()
        assert "changed while it was loading" in str(change.error)
        assert repository.parameters("a") == live


async def test_parts_that_are_replaced_in_a_load_are_refused(tmp_path, monkeypatch):
    installed("openvino")
    path = tmp_path / "a.blob"
    parts = (await compile_model(onnx_models.dense(), path, device="cpu", engine="openvino")).parts
    other = shutil.copy(parts, tmp_path / "other")
    after(monkeypatch, _sources, "read_model", lambda: shutil.move(other, parts))
    with pytest.raises(ModelError, match="changed while it was loading"):
        _sources.read_session(SessionSpec("", {}, path, {}))

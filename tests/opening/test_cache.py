"""What we export or quantize is made once, and is never used unless it is whole."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncnnfw import ModelError
from asyncnnfw._models.cache import kept
from asyncnnfw._runtime.jobs import Job


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCNNFW_CACHE", str(tmp_path / "cache"))
    (file := tmp_path / "weights").write_text("one")
    return file


class Maker(list):
    def __call__(self, path):
        self.append(path)
        path.write_text(f"made {len(self)}")
        path.with_name("data").write_text("weights")


def test_it_is_keyed_by_the_files_the_recipe_and_the_versions(source, monkeypatch):
    make = Maker()

    def get(recipe="export"):
        return kept([source], recipe, make, Job(), ["numpy"]).read_text()

    assert [get(), get(), get("int8")] == ["made 1", "made 1", "made 2"]
    source.write_text("two")
    assert get() == "made 3"
    monkeypatch.setattr("importlib.metadata.version", lambda _: "99")
    assert [get(), get()] == ["made 4", "made 4"]


def test_it_serves_where_the_packages_that_made_it_are_not_installed(source):
    path = kept([source], "export", Maker(), Job(), ["numpy"])
    assert kept([source], "export", None, Job(), ["no-such-package"]) == path


@pytest.mark.parametrize("name", ["model.onnx", "data", "checksums.json"])
@pytest.mark.parametrize("damage", [lambda f: f.unlink(), lambda f: f.write_text("weighty")])
def test_a_damaged_one_is_made_again(source, name, damage):
    damage(kept([source], "export", make := Maker(), Job()).with_name(name))
    assert kept([source], "export", make, Job()).read_text() == "made 2"


def test_a_failure_leaves_nothing(source):
    def fail(path):
        path.write_text("half")
        raise ModelError("no")

    with pytest.raises(ModelError, match="no"):
        kept([source], "export", fail, Job())
    assert not list(source.parent.rglob("model.onnx"))


def test_of_several_that_start_at_once_one_makes_it(source):
    waiting, make = threading.Event(), Maker()

    def get(_):
        job = Job(lambda *_: waiting.set())
        return kept([source], "export", lambda path: waiting.wait(60) and make(path), job)

    with ThreadPoolExecutor(4) as threads:
        assert {path.read_text() for path in threads.map(get, range(4))} == {"made 1"}


def test_a_folder_that_cannot_be_written_is_named(source, monkeypatch):
    monkeypatch.setenv("ASYNCNNFW_CACHE", str(source))
    with pytest.raises(ModelError, match="set ASYNCNNFW_CACHE"):
        kept([source], "export", Maker(), Job())


def test_a_config_that_is_edited_in_the_hubs_cache_counts(source):
    (blob := source.parent / "blobs" / ("a" * 40)).parent.mkdir()
    make = Maker()
    for text in "one", "two":
        blob.write_text(text)
        kept([blob], "export", make, Job())
    assert len(make) == 2

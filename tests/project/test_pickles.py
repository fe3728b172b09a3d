"""Pickles of every release still load, and new ones name only public paths."""

import asyncio
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import stored_values

RELEASED = sorted(Path(__file__).parent.glob("pickles/*.pickle"))


@pytest.fixture(scope="module")
def fresh():
    return asyncio.run(stored_values.make())


def assert_whole(loaded, fresh):
    assert loaded.keys() <= fresh.keys()
    for name in "info", "device", "stage", "train_info", "enums":
        assert loaded[name] == fresh[name]
    for name in "tensor", "policy", "tuning", "error":
        assert repr(loaded[name]) == repr(fresh[name])
    for name in "outputs", "own_outputs":
        assert loaded[name].keys() == fresh[name].keys()
        for key, array in fresh[name].items():
            np.testing.assert_allclose(loaded[name][key], array, atol=1e-5)
    np.testing.assert_array_equal(loaded["tensor"], stored_values.PIXELS)
    stats, batching = loaded["stats"], loaded["batching"]
    assert (batching.enabled, batching.max_size, batching.reason) == (True, 8, None)
    assert stats.completed == stats.batch_size.count == stats.devices["cpu"].workers == 1
    assert stats.devices["cpu"].batching == batching and repr(stats)


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: file.stem)
def test_a_released_pickle_loads_whole(file, fresh):
    assert_whole(loaded := pickle.loads(file.read_bytes()), fresh)
    np.testing.assert_array_equal(loaded["policy"].examples, [stored_values.PIXELS])


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: file.stem)
def test_a_released_pickle_loads_before_the_package_is_imported(file):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['device'].engine)"
    printed = subprocess.check_output([sys.executable, "-Pc", program], input=file.read_bytes())
    assert printed == b"litert\n"


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_new_pickles_name_only_public_paths(fresh, protocol):
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    assert_whole(Recorder(io.BytesIO(pickle.dumps(fresh, protocol))).load(), fresh)
    ours = {path for path in named if path.startswith("asyncnnfw")}
    assert "asyncnnfw.Outputs" in ours and {path for path in ours if "._" in path} == set()

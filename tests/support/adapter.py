"""An engine's adapter, driven with no pool in between."""

import subprocess
import sys
import textwrap

import numpy as np

from asyncnnfw._engines.model import Model, Runner
from asyncnnfw._engines.registry import engine_named
from asyncnnfw._models.blob import Blob
from asyncnnfw._models.source import ModelSource
from asyncnnfw._options import Device
from support.needs import ROOT


def load(name, data, *, device="cpu", options=None, **details):
    engine = engine_named(name)
    settings = engine.settings(Device.parse(device), options or {})
    (kind,) = engine.formats
    return Model(name, ModelSource(kind, Blob(data), "the model"), settings, **details)


def runner(name, data, **details):
    """A function from input arrays to the list of outputs."""
    run = Runner(load(name, data, **details)).run
    return lambda *arrays: run(arrays)


def rows(count, width, dtype=np.float32):
    return np.random.default_rng(count).uniform(-4, 4, (count, width)).astype(dtype)


def in_new_process(code, **details):
    """Runs code that may use this module's names. Returns the finished process."""
    prelude = f"import sys; sys.path.insert(0, {str(ROOT / 'tests')!r})\n"
    script = f"{prelude}from support.adapter import *\n{textwrap.dedent(code)}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, **details)
    assert done.returncode == 0, done.stderr
    return done

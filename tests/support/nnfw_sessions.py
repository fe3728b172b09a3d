"""What the tests of asyncnnfw.nnfw share."""

import contextlib
import threading

import numpy as np
import pytest

from asyncnnfw import TensorInfo, nnfw
from support import onert_models

X = np.arange(4, dtype=np.float32).reshape(1, 4)


def is_1_31():
    return onert_models.runtime_version() >= (1, 31)


@pytest.fixture
def needs_1_31():
    if not is_1_31():
        pytest.skip("onert 1.30 lacks this; run the suite again with ASYNCNNFW_ONERT_LIBRARY")


def floats(*shape):
    return TensorInfo(shape=shape, dtype=np.float32)


@contextlib.asynccontextmanager
async def loaded(model, **kernels):
    onert_models.library()
    async with nnfw.Session(preflight=False) as session:
        for name, kernel in kernels.items():
            session.register_custom_operation(name, kernel)
        await session.load_circle_from_buffer(model)
        yield session


@contextlib.asynccontextmanager
async def prepared(model, **kernels):
    async with loaded(model, **kernels) as session:
        await session.prepare()
        yield session


class HeldKernel:
    """y = 2 x, once `release` is set."""

    def __init__(self):
        self.entered, self.release = threading.Event(), threading.Event()
        self.seen = []

    def __call__(self, inputs, outputs, options):
        self.entered.set()
        assert self.release.wait(30)
        self.seen.append(inputs[0].copy())
        outputs[0][...] = 2 * inputs[0]

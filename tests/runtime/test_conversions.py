"""Quick conversions agree with the plain one, and large ones leave the loop."""

import threading

import anyio
import numpy as np
import pytest
from support import onnx_models
from support.pools import outcomes, until

from asyncnnfw import DeadlineError, InputError, open_session
from asyncnnfw._runtime import conversions
from asyncnnfw._tensors.inputs import as_array, convert

pytestmark = pytest.mark.anyio

NUMBERS = [
    0,
    3,
    -1,
    True,
    2.5,
    2**31 - 1,
    2**31,
    -(2**31) - 1,
    2**63,
    2**24 + 1,
    1e39,
    3.4028235e38,
]
NUMBERS += [np.inf, np.nan, np.float32(1.5), np.float64(1e300), np.int32(7), np.int64(2**40)]
LARGE = np.arange(3 * 400 * 700).reshape(3, 400, 700) / 7


@pytest.mark.parametrize("shape", [(), (1, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, bool])
async def test_quick_conversions_give_the_plain_result_or_error(dtype, shape):
    values = NUMBERS
    if shape:
        values = [
            np.full((1, 4), number)[:, ::step][:, :2] for number in NUMBERS for step in (1, 2)
        ]
        values += [value.astype(value.dtype.newbyteorder()) for value in values]
    async with open_session(onnx_models.identity(dtype, shape), batching=False) as session:
        results = await outcomes(session, [[value] for value in values])
    (info,) = session.inputs
    for value, result in zip(values, results, strict=True):
        try:
            expected = convert(as_array(value, info), info, copy=True)
        except InputError as error:
            assert repr(result) == repr(error)
        else:
            np.testing.assert_array_equal(result[0], expected, strict=True)


@pytest.fixture
def pieces(monkeypatch):
    """The thread that converts each piece. They wait for `go`."""

    class Pieces(list):
        go = threading.Event()

    def watched(array, info, copy):
        seen.append(threading.current_thread())
        seen.go.wait()
        return convert(array, info, copy)

    seen = Pieces()
    monkeypatch.setattr(conversions, "convert", watched)
    yield seen
    seen.go.set()


def open_identity():
    return open_session(onnx_models.identity(shape=("n", "a", "b")), batching=False)


async def test_a_large_conversion_leaves_the_loop_free_and_a_bad_value_fails_alone(pieces):
    bad = LARGE.copy()
    bad[-1, -1, -1] = 1e300
    requests = [LARGE, bad, LARGE.astype(np.float32).T, LARGE.astype(">f4")]

    async def callers():
        results.extend(await outcomes(session, requests))

    results = []
    async with open_identity() as session, anyio.create_task_group() as tasks:
        tasks.start_soon(callers)
        await until(lambda: pieces)
        assert (await session.run(np.ones((1, 1, 1))))[0] == 1
        pieces.go.set()
    assert threading.current_thread() not in pieces
    assert isinstance(results[1], InputError) and "cannot hold 1e+300" in str(results[1])
    for i in 0, 2, 3:
        np.testing.assert_array_equal(results[i][0], requests[i].astype(np.float32), strict=True)


async def test_a_request_that_ends_during_its_conversion_is_read_no_further(pieces, monkeypatch):
    stop = conversions.Conversion.stop

    def stop_and_go(conversion):
        threading.Timer(0.01, pieces.go.set).start()
        stop(conversion)
        read.append(len(pieces))

    read = []
    monkeypatch.setattr(conversions.Conversion, "stop", stop_and_go)
    async with open_identity() as session:
        with pytest.raises(DeadlineError):
            await session.run(LARGE, timeout=0.05)
        await until(lambda: not any(thread.is_alive() for thread in pieces))
        assert read == [len(pieces)] and len(pieces) <= 1
        assert session.stats().queued == 0


async def test_a_request_whose_conversion_cannot_be_handed_over_holds_no_room(monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(conversions.Converter, "add", fail)
    async with open_identity() as session:
        with pytest.raises(MemoryError):
            await session.run(LARGE)
        assert session.stats().queued == 0

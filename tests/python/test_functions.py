"""A Python function as a model."""

import collections
import gc
import threading
import time
import traceback
import weakref
from dataclasses import replace

import anyio
import httpx
import numpy as np
import pytest
from support.needs import package
from support.pools import outcomes, until

from asyncnnfw import (
    BatchPolicy,
    ClosedError,
    DeadlineError,
    InferenceError,
    InputError,
    ModelError,
    UnsupportedError,
    open_session,
    sync,
    tune,
)
from asyncnnfw._opening import batching
from asyncnnfw._trials.runner import TrialRunner

pytestmark = pytest.mark.anyio

X = np.float32([[1, 2, 3, 4]])
TESTED = BatchPolicy(verify="test")
TOGETHER = BatchPolicy(max_size=8, max_delay=30, verify="test")


def rows(count):
    return [X + i for i in range(count)]


class Gated:
    """Doubles its input. Once `hold` is called, each call waits to be let through."""

    def __init__(self):
        self.seen, self.entered, self.gate = [], threading.Event(), threading.Event()
        self.gate.set()

    def hold(self):
        self.seen.clear()
        self.entered.clear()
        self.gate.clear()

    def __call__(self, x):
        self.seen.append(x)
        self.entered.set()
        assert self.gate.wait(60)
        return 2 * x


async def test_requests_share_one_call_on_one_worker():
    calls = []

    def affine(x, shift):
        calls.append((threading.get_ident(), len(x)))
        return x * 2 + shift

    async with open_session(affine, examples=[[X, X]], batching=TOGETHER) as session:
        assert (session.engine, session.batching.evidence) == ("python", "tested")
        assert [(i.name, i.shape) for i in session.inputs] == [
            ("x", (None, 4)),
            ("shift", (None, 4)),
        ]
        assert threading.get_ident() not in dict(calls)
        calls.clear()
        results = await outcomes(session, [{"shift": X, "x": x} for x in rows(8)])
        stats = session.stats()
    np.testing.assert_array_equal([r["output_0"] for r in results], [2 * x + X for x in rows(8)])
    ((thread, size),) = calls
    assert size == 8 and thread != threading.get_ident()
    assert (stats.completed, stats.batches, stats.devices["cpu"].workers) == (8, 1, 1)


Pair = collections.namedtuple("Pair", "low high")


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (lambda x: (x, -x), ["output_0", "output_1"]),
        (lambda x: [x, -x], ["output_0", "output_1"]),
        (lambda x: Pair(x, -x), ["low", "high"]),
        (lambda x: {"a": x, "none": None, "b": (-x,)}, ["a", "b.0"]),
        (lambda x: (x.tolist(), np.asfortranarray(-x).astype(">f4")), ["output_0", "output_1"]),
    ],
)
def test_each_form_of_result_keeps_its_names(function, names):
    with sync.open_session(function, examples=[X], batching=TESTED) as session:
        outputs = session.run(np.vstack(rows(3)))
        assert session.batching.enabled and list(outputs.keys()) == names
        np.testing.assert_array_equal(list(outputs), [np.vstack(rows(3)), -np.vstack(rows(3))])


def test_mappings_are_passed_by_keyword_and_scalars_are_shared():
    def scale(*, x, factor):
        return x * factor

    with sync.open_session(scale, examples=[{"factor": 2.0, "x": X}], batching=TESTED) as session:
        assert [info.shape for info in session.inputs] == [(), (None, 4)]
        assert session.batching.enabled and session.run([3.0, X])[0].tolist() == [[3, 6, 9, 12]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: np.cumsum(x, 0),
        lambda x: x / max(np.abs(x).max(), 1e4),
        lambda x: x * 0 if np.isnan(x).any() else x,
        lambda x: x.sum(0),
        lambda x: np.sort(x, 0),
    ],
)
async def test_a_function_that_mixes_rows_is_not_batched(function):
    async with open_session(function, examples=rows(2), batching=TESTED) as session:
        assert not session.batching.enabled and "Python code" in session.batching.reason
        results = await outcomes(session, rows(8))
    np.testing.assert_array_equal([r[0] for r in results], [function(x) for x in rows(8)])


def test_large_integers_are_tried_but_not_such_as_could_be_a_size():
    seen = []

    def rare(ids):
        seen.append(np.abs(ids).max())
        return ids + (ids.max() > 5000)

    with sync.open_session(rare, examples=[np.array([[3, 7]])], batching=TESTED) as session:
        assert not session.batching.enabled and max(seen) <= 30_000


async def test_lengths_that_differ_between_examples_are_padded():
    def total(values, attention_mask):
        return {"sum": (values * attention_mask).sum(1), "each": values * 2}

    def request(n):
        return [np.arange(1, n + 1, dtype=np.float32)[None], np.ones((1, n), np.int64)]

    examples = [request(7), request(9)]
    async with open_session(total, examples=examples, batching=TESTED) as session:
        assert session.batching.padding is None and "pad=0" in session.batching.reason
    async with open_session(total, examples=examples, batching=replace(TOGETHER, pad=0)) as session:
        assert session.batching.padding == "tested"
        assert [info.shape for info in session.outputs] == [(None,), (None, None)]
        results = await outcomes(session, [request(n) for n in range(8, 16)])
        assert session.stats().padding_share > 0
    assert [r["sum"].item() for r in results] == [n * (n + 1) / 2 for n in range(8, 16)]
    assert [r["each"].shape for r in results] == [(1, n) for n in range(8, 16)]


async def test_by_default_it_sees_only_its_examples_and_runs_singly(caplog):
    function = Gated()
    async with open_session(function, examples=rows(2)) as session:
        np.testing.assert_array_equal(function.seen, rows(2))
        await outcomes(session, rows(50))
    assert {len(x) for x in function.seen} == {1} and not session.batching.enabled
    (warning,) = (record.getMessage() for record in caplog.records if record.levelname == "WARNING")
    for text in session.batching.reason, warning:
        assert "batching=BatchPolicy(verify='test')" in text


def test_the_trial_is_as_long_on_a_busy_machine():
    def calls(delay):
        sizes = []
        function = lambda x: sizes.append(len(x)) or time.sleep(delay) or x * 2  # noqa: E731
        with sync.open_session(
            function, examples=[X], batching=replace(TESTED, max_size=3)
        ) as session:
            assert session.batching.evidence == "tested"
        return sizes.count(3)

    assert calls(0) == calls(0.01)


@pytest.mark.parametrize("each_row", [True, False])
def test_the_trial_is_skipped_where_a_batch_gains_nothing(each_row, monkeypatch):
    tried = []
    monkeypatch.setattr(batching, "try_hostile_neighbours", lambda *_: tried.append(True))
    monkeypatch.setattr(
        TrialRunner, "seconds", property(lambda _: 0.1 * (rows[-1] if each_row else 1))
    )
    rows = []
    function = lambda x: rows.append(len(x)) or x  # noqa: E731
    with sync.open_session(function, examples=[X], batching=TESTED) as session:
        assert session.batching.enabled == bool(tried) == (not each_row)
        assert not each_row or "no quicker" in session.batching.reason


@pytest.mark.parametrize("policy", [True, TOGETHER])
@pytest.mark.parametrize("example", [X, np.vstack(rows(3))])
@pytest.mark.parametrize("keeps_axis", [False, True])
async def test_it_may_return_a_list_with_an_array_for_each_row(policy, example, keeps_axis):
    def each(x):
        return [2 * (row[None] if keeps_axis else row) for row in x]

    async with open_session(each, examples=[example], batching=policy) as session:
        assert [(info.name, info.shape) for info in session.outputs] == [("output_0", (None, 4))]
        assert session.batching.enabled == (policy is TOGETHER)
        results = await outcomes(session, rows(8))
    np.testing.assert_array_equal(results, [[2 * x] for x in rows(8)])


def test_a_list_of_outputs_stays_one_though_the_example_has_as_many_rows():
    with sync.open_session(
        lambda x: [x.min(0), x.max(0)], examples=[np.vstack(rows(2))]
    ) as session:
        np.testing.assert_array_equal(list(session.run(X)), [X[0], X[0]])


async def test_the_rows_arrays_may_differ_in_size_if_each_request_has_one():
    async with open_session(lambda x: [row[row > 2] for row in x], examples=[X]) as session:
        assert [y.tolist() for (y,) in await outcomes(session, rows(2))] == [[[3, 4]], [[3, 4, 5]]]
        with pytest.raises(InferenceError, match="send one row in each request"):
            await session.run(np.vstack(rows(2)))


@pytest.mark.parametrize("batching", [False, BatchPolicy(verify=False)])
def test_trial_inputs_can_be_prevented(batching):
    function = Gated()
    with sync.open_session(function, examples=[X], batching=batching) as session:
        assert session.batching.enabled == bool(batching)
    assert (np.vstack(function.seen) == X).all()


@pytest.mark.parametrize("kind", [ZeroDivisionError, SystemExit, KeyboardInterrupt])
async def test_an_exception_fails_only_its_request_and_is_the_cause(kind):
    def fussy(x):
        if (x[:, 0] == 6).any():
            raise kind("not six")
        return x

    async with open_session(fussy, examples=[X * 10], batching=TOGETHER) as session:
        results = await outcomes(session, rows(8))
    error = results.pop(5)
    assert isinstance(error, InferenceError) and f"{kind.__name__}: not six" in str(error)
    assert type(error.__cause__) is kind
    assert traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "fussy"
    assert [outputs[0][0, 0] for outputs in results] == [1, 2, 3, 4, 5, 7, 8]


async def test_neither_exceptions_nor_the_function_outlive_the_session():
    class Failure(Exception):
        pass

    raised = weakref.WeakSet()

    def failure():
        raised.add(error := Failure())
        return error

    def fussy(x):
        if (x[:, 0] == 6).any():
            raise failure()
        return x

    async with open_session(fussy, examples=[X * 10], batching=TOGETHER) as session:
        await outcomes(session, rows(8))
    function = weakref.ref(fussy)
    del fussy
    gc.collect()
    assert not raised and function() is None


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: x[0], "rank 2 for the examples"),
        (lambda x: x.astype(np.float64), "now float64"),
        (lambda x: None, "without output 'output_0'"),
        (lambda x: (x, x), "returned 2 outputs"),
        (lambda x: object(), "must be an array"),
    ],
)
def test_a_result_unlike_those_of_the_examples_fails_its_request(result, message):
    with sync.open_session(lambda x: result(x) if x[0, 0] == 77 else x, examples=[X]) as session:
        with pytest.raises(InferenceError, match=message):
            session.run(X * 77)
        np.testing.assert_array_equal(session.run(X)[0], X)


@pytest.mark.parametrize("width", [4, 100_000])
def test_the_function_owns_its_inputs_and_the_caller_its_outputs(width):
    kept, buffer = [], np.zeros((64, width), np.float32)

    def hoarder(x):
        x += 1
        kept.append(x)
        buffer[: len(x)] = x
        return buffer[: len(x)]

    requests = [np.full((1, width), i, np.float32) for i in range(5)]
    with sync.open_session(hoarder, examples=requests[:2]) as session:
        kept.clear()
        results = [session.run(x)[0] for x in requests]
    for i in range(5):
        assert (requests[i] == i).all() and (kept[i] == i + 1).all() and (results[i] == i + 1).all()


async def test_deadlines_and_priorities_hold_while_the_function_runs():
    function = Gated()
    async with open_session(function, examples=[X], batching=False) as session:
        function.hold()
        with pytest.raises(DeadlineError):
            await session.run(X, timeout=0.2)
        await until(function.entered.is_set)
        async with anyio.create_task_group() as tasks:
            for level in (1, 3, 2):
                tasks.start_soon(lambda level=level: session.run(X * level, priority=level))
            await until(lambda: session.stats().queued == 3)
            function.gate.set()
    assert [x[0, 0] for x in function.seen] == [1, 3, 2, 1]


async def test_closing_waits_for_a_running_call_and_leaves_the_loop_free():
    function, results = Gated(), []
    session = await open_session(function, examples=[X], batching=False)
    function.hold()

    async def call():
        results.extend(await outcomes(session, [X, X]))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call)
        await until(lambda: function.entered.is_set() and session.stats().queued == 1)
        tasks.start_soon(session.aclose, False)
        await until(lambda: session.stats().failed)
        function.gate.set()
    assert {type(result).__name__ for result in results} == {"Outputs", ClosedError.__name__}


def test_a_worker_keeps_its_thread_local_data():
    local = threading.local()

    def count(x):
        local.calls = getattr(local, "calls", 0) + 1
        return np.full(len(x), local.calls)

    with sync.open_session(count, examples=[X], batching=False) as session:
        assert [session.run(X)[0].item() for _ in range(3)] == [1, 2, 3]


async def test_streams_sequences_and_reload_work():
    def step(x, total):
        return {"next": total + x}

    async with open_session(step, examples=[[X, X]], state={"next": "total"}) as session:
        async with session.sequence() as sequence, sequence.stream([X] * 3) as results:
            assert [outputs[0][0, 0] async for outputs in results] == [1, 2, 3]
        await session.reload(lambda x, total: {"next": total - 2 * x})
        async with session.stream([X, x] for x in rows(50)) as results:
            assert [outputs[0][0, 0] async for outputs in results] == list(range(-1, 49))


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_it_is_served(anyio_backend):
    from asyncnnfw.serve import create_app  # The other tests here need no extra.

    async with open_session(lambda x: {"y": -x}, examples=[X]) as session:
        transport = httpx.ASGITransport(create_app({"f": session}))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            x = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}
            reply = await client.post("/v2/models/f/infer", json={"inputs": [x]})
    assert reply.json()["outputs"][0]["data"] == [-1, -2, -3, -4]


async def test_text_goes_in_and_out():
    def shout(words):
        return {"loud": [word.upper() for word in words], "size": np.array([len(w) for w in words])}

    async with open_session(shout, examples=[np.array(["a", "bc"])], batching=TOGETHER) as session:
        results = await outcomes(session, [np.array(["é" * n]) for n in range(8)])
        assert session.stats().batches == 1
    assert [(r["loud"][0], r["size"][0]) for r in results] == [("É" * n, n) for n in range(8)]


def test_a_dataframe_example_goes_by_name_or_as_a_matrix():
    pandas = package("pandas")
    frame = pandas.DataFrame({"city": ["Oslo", "Lima"], "size": [2, 3]})
    with sync.open_session(lambda size, city: city * size, examples=[frame]) as session:
        assert session.run(frame[1:])[0].tolist() == ["LimaLimaLima"]
    with pytest.raises(InputError, match=r"column 'city' has .*lambda \*\*columns"):
        sync.open_session(lambda x: x, examples=[frame])
    numbers = pandas.DataFrame({"a": [1.0, 2], "b": [3, 5]})
    with sync.open_session(lambda x: x.sum(1), examples=[numbers]) as session:
        assert session.run(numbers)[0].tolist() == [4, 7]


def test_outputs_and_input_shapes_apply():
    def several(x):
        return {"a": x, "b": x.sum(1), "notes": object()}

    options = {"outputs": ["b", "a"], "input_shapes": {"x": (None, range(1, 7))}}
    with sync.open_session(several, examples=[X], **options) as session:
        assert [(o.name, o.shape) for o in session.outputs] == [("b", (None,)), ("a", (None, None))]
        assert session.run(np.ones((1, 6)))[0] == 6
        with pytest.raises(InputError, match="from 1 to 6"):
            session.run(np.ones((1, 7)))


async def coroutine(x):
    return x


@pytest.mark.parametrize(
    ("function", "options", "kind", "message"),
    [
        (abs, {"examples": None}, InputError, r"examples=\[x\]"),
        (coroutine, {}, InputError, "is async"),
        (lambda a, b: a, {}, InputError, "cannot be called with 1 input"),
        (lambda x: x, {"examples": [{"y": X}]}, InputError, r"with the names \['y'\]"),
        (lambda x: x, {"examples": [X, X[0]]}, InputError, "one rank"),
        (lambda x: x, {"examples": [X, [X, X]]}, InputError, r"examples\[1\] needs"),
        (lambda x: x, {"examples": [X * 1j]}, InputError, "complex"),
        (lambda x: None, {}, ModelError, "one at least"),
        (lambda x: x[5], {}, ModelError, r"on examples\[0\], the model raised IndexError"),
        (abs, {"outputs": ["y"]}, InputError, "no output 'y'"),
        (abs, {"device": "gpu"}, UnsupportedError, "chooses its own device"),
        (abs, {"isolation": "process"}, UnsupportedError, "runs in this interpreter"),
        (abs, {"threads": 2}, InputError, "cannot reach into a function"),
        (abs, {"engine_options": {"fast": True}}, InputError, "takes no engine_options"),
        (abs, {"engine": "onnxruntime"}, InputError, "leave engine= out"),
        ("model.onnx", {"engine": "python"}, InputError, "needs a function"),
        (object(), {}, InputError, "model.predict"),
    ],
)
def test_a_mistake_at_open_is_named(function, options, kind, message):
    with pytest.raises(kind, match=message):
        sync.open_session(function, **{"examples": [X], **options})


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_tune_never_calls_it_from_two_workers(anyio_backend):
    tuning = await tune(np.tanh, examples=[X], budget=1, callers=16)
    assert {(t.options["engine"], t.options.get("workers")) for t in tuning.trials} == {
        ("python", None)
    }
    async with open_session(np.tanh, **tuning.options) as session:
        np.testing.assert_array_equal((await session.run(X))[0], np.tanh(X))

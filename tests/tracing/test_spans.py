"""The spans of requests and of opening."""

import subprocess
import sys

import anyio
import numpy as np
import pytest
from support import onnx_models
from support.needs import installed
from support.pools import gathering, open_slow, outcomes, quick, until, worker_held
from support.text_models import embedder_folder, reranker_folder

import asyncnnfw.sync
from asyncnnfw import (
    DeadlineError,
    InferenceError,
    InputError,
    ModelError,
    QueueFullError,
    open_embedder,
    open_reranker,
    open_session,
)

pytestmark = pytest.mark.anyio

ROW = np.ones((1, 4), np.float32)
RUN, OPEN = "asyncnnfw.run", "asyncnnfw.open"


def ours(span):
    return {key.removeprefix("asyncnnfw."): value for key, value in span.attributes.items()}


async def test_each_request_of_a_batch_is_a_span_under_its_own_caller(spans, tmp_path):
    (path := tmp_path / "same.onnx").write_bytes(onnx_models.identity())
    timings = {}

    async def call():
        with spans.under("caller") as caller:
            timings[caller.context.span_id] = (await session.run(ROW)).timing
            assert [span for span in spans(RUN) if span.parent == caller.context]

    async with open_session(path, **gathering(3)) as session, anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(call)
    assert {span.parent.span_id: ours(span) for span in spans(RUN)} == {
        caller: {"model": "same.onnx", **vars(timing)} for caller, timing in timings.items()
    }
    assert [timing.batch_size for timing in timings.values()] == [3, 3, 3]
    assert tmp_path.name not in spans.text()


async def test_opening_and_reloading_are_spans(spans, tmp_path):
    with spans.under("start") as start:
        async with open_session(onnx_models.identity()) as session:
            await session.reload(onnx_models.identity())
        with pytest.raises(ModelError):
            await open_session(tmp_path / "absent.onnx")
    assert [span.parent for span in spans(OPEN)] == [start.context] * 3
    assert [span.status.is_ok for span in spans(OPEN)] == [True, True, False]
    assert ours(spans(OPEN)[2]) == {"model": "absent.onnx", "error.type": "ModelError"}
    assert not spans(RUN)


async def test_the_provider_may_be_set_after_opening(start_tracing):
    async with open_session(onnx_models.identity()) as session:
        await session.run(ROW)
        spans = start_tracing()
        await session.run(ROW)
    assert [span.name for span in spans()] == [RUN]


async def test_streams_and_sequences_make_a_span_for_each_request(spans):
    async with open_session(onnx_models.add((1, 4)), state={"y": "b"}) as session:
        with spans.under("caller") as caller:
            async with session.stream([[ROW, ROW]] * 3) as results:
                assert len([each async for each in results]) == 3
            async with session.sequence() as sequence:
                await sequence.run(ROW)
    assert [span.parent for span in spans(RUN)] == [caller.context] * 4


def test_a_blocking_session_makes_spans(spans):
    with spans.under("caller") as caller:
        with asyncnnfw.sync.open_session(onnx_models.identity()) as session:
            timing = session.run(ROW).timing
    assert [span.parent for span in spans(OPEN) + spans(RUN)] == [caller.context] * 2
    assert ours(spans(RUN)[0]) == vars(timing)


async def test_a_span_says_how_its_request_ended(spans):
    async with open_slow(max_queue=1, overflow="reject") as session, worker_held(session):
        with pytest.raises(DeadlineError):
            await session.run(quick(0), timeout=0.001)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(session.run, quick(1))
            await until(lambda: session.stats().queued == 1)
            with pytest.raises(QueueFullError):
                await session.run(quick(2))
            tasks.cancel_scope.cancel()
    late, refused, left, stopped = map(ours, spans(RUN))
    assert (late["error.type"], late["state"], late["computed"]) == ("DeadlineError", "queued", 0)
    assert late["queued"] > 0 and refused == {"error.type": "QueueFullError"}
    assert left["cancelled"] and stopped["cancelled"] and stopped["computed"] > 0
    assert [span.status.is_ok for span in spans(RUN)] == [False, False, True, True]


async def test_no_span_holds_the_words_of_an_error(spans):
    def fussy(x):
        if (x == 7).any():
            raise ValueError("a secret")
        return x

    async with open_session(fussy, examples=[ROW], batching=False) as session:
        failed, wrong = await outcomes(session, [ROW * 7, {"a secret": ROW}])
    assert (type(failed), type(wrong)) == (InferenceError, InputError)
    assert "secret" in str(failed) and "secret" in str(wrong)
    assert isinstance(failed.__cause__, ValueError)
    assert {ours(span)["error.type"] for span in spans(RUN)} == {"InferenceError", "InputError"}
    assert "secret" not in spans.text()


@pytest.mark.parametrize("kind", ["embed", "score"])
async def test_a_list_of_texts_is_one_span(spans, tmp_path, kind):
    installed("tokenizers")
    texts = ["the cat sat on the mat"] * 20
    make = embedder_folder if kind == "embed" else reranker_folder
    async with (open_embedder if kind == "embed" else open_reranker)(make(tmp_path)) as model:
        with spans.under("caller") as caller:
            await (model.embed(texts) if kind == "embed" else model.score("a cat", texts))
        largest = model.stats().batch_size.quantile(1)
    assert [span.name for span in spans()] == [OPEN, f"asyncnnfw.{kind}", "caller"]
    figures = ours(span := spans()[1])
    assert span.parent == caller.context and "cat" not in spans.text()
    assert figures["queued"] > 0 and figures["computed"] > 0 and figures["batch_size"] == largest


def test_opentelemetry_is_not_imported_for_an_application_that_does_not_use_it(tmp_path):
    installed("opentelemetry")
    (path := tmp_path / "same.onnx").write_bytes(onnx_models.identity())
    program = f"""
import sys, numpy, asyncnnfw.sync
with asyncnnfw.sync.open_session({str(path)!r}) as session:
    session.run(numpy.ones((1, 4), "float32"))
print([name for name in sys.modules if "opentelemetry" in name])
"""
    assert subprocess.check_output([sys.executable, "-Pc", program], text=True) == "[]\n"

"""Each item's passage through a stage is a span."""

import anyio
import pytest
from support.pools import FOREVER, open_slow, quick, until
from support.streams import collect

from asyncnnfw import Branches, Stage, pipeline

pytestmark = pytest.mark.anyio


def by_stage(spans):
    return {
        (span.attributes["asyncnnfw.stage"], span.attributes.get("asyncnnfw.item")): span
        for span in spans("asyncnnfw.stage")
    }


async def test_stages_are_under_the_callers_span_and_their_work_under_them(spans):
    def plain(n):
        with spans.under(f"plain {n}"):
            return n

    def generator(n):
        with spans.under(f"generator {n}"):
            request = quick(n)
        yield request

    async def everything(items):
        async for item in items:
            yield item

    async with open_slow() as session:
        stages = plain, generator, Branches(model=session), Stage(everything, whole=True)
        with spans.under("caller") as caller:
            await collect(pipeline(range(2), *stages))
    found = by_stage(spans)
    each = {(name, n) for name in ("plain", "generator", "model") for n in range(2)}
    assert found.keys() == each | {("everything", None)}
    assert {span.parent.span_id for span in found.values()} == {caller.get_span_context().span_id}
    for name, n in each - {("model", 0), ("model", 1)}:
        assert spans(f"{name} {n}")[0].parent.span_id == found[name, n].context.span_id
    parents = {span.parent.span_id for span in spans("asyncnnfw.run") if span.parent}
    assert parents == {found["model", n].context.span_id for n in range(2)}


async def test_a_span_has_an_errors_class_and_none_of_the_users_data(spans):
    async with open_slow() as session:
        for stage in Stage(int, carry=True), Stage(session, carry=True):
            await collect(pipeline([("secret", "secret")], stage, return_exceptions=True))
    kinds = [span.attributes["error.type"] for span in spans("asyncnnfw.stage")]
    assert kinds == ["ValueError", "InputError"] and "secret" not in spans.text()


async def test_leaving_the_block_ends_the_spans_as_cancelled(spans):
    async def wait(_):
        waiting.set()
        await anyio.sleep_forever()

    waiting = anyio.Event()
    async with open_slow() as session:
        async with pipeline([FOREVER], Branches(model=session, wait=wait)):
            await waiting.wait()
            await until(lambda: session.stats().queue_time.count)
    assert [span.attributes["asyncnnfw.cancelled"] for span in by_stage(spans).values()] == [
        True
    ] * 2

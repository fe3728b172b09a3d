import anyio
import pytest

from asyncnnfw._tuning.measuring import measure

pytestmark = pytest.mark.anyio


async def test_all_callers_are_in_flight_at_once_and_share_the_requests():
    seen, everyone = [], anyio.Event()

    async def call(request):
        seen.append(request)
        if len(seen) == 5:
            everyone.set()
        await everyone.wait()

    load = await measure(call, "abc", callers=5, seconds=0)
    assert seen == list("abcab")
    assert 0 < load.p50 <= load.p99 <= 5 / load.requests_per_second


async def test_an_error_stops_the_callers_and_comes_out_bare():
    async def call(request):
        if request:
            raise KeyError(request)
        await anyio.sleep_forever()

    with pytest.raises(KeyError):
        await measure(call, [0, 1], callers=4, seconds=60)

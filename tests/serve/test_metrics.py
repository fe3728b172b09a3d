import asyncio

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support import onnx_models
from support.crashes import DEADLY, fragile

from asyncnnfw import DeadlineError, InferenceError, QueueFullError, open_session
from asyncnnfw.serve import Collector

pytestmark = pytest.mark.asyncio

NAME = 'a "model"\n\\ of mine'


def scrape(session):
    """Each sample's value, by its name and its labels other than the model."""
    registry = CollectorRegistry()
    registry.register(Collector({NAME: session}))
    samples = {}
    for family in text_string_to_metric_families(generate_latest(registry).decode()):
        for sample in family.samples:
            assert sample.labels.pop("model") == NAME
            samples[sample.name.removeprefix("asyncnnfw_"), *sample.labels.values()] = sample.value
    return samples


async def test_histograms_count_batches_and_requests():
    async with open_session(onnx_models.embedding()) as session:
        for rows in (1, 2, 2):
            await session.run(np.ones((rows, 3), np.int64))
        samples = scrape(session)
        with pytest.raises(InferenceError):
            await session.run(np.int64([[99]]))
        assert scrape(session)["requests_total", "failed"] == 1
    assert samples["requests_total", "completed"] == 3
    assert [samples["batch_size_rows_bucket", "cpu", le] for le in ("1.0", "2.0")] == [1, 3]
    assert samples["batch_size_rows_sum", "cpu"] == 5
    for name in ("queue_time_seconds", "compute_time_seconds"):
        assert samples[f"{name}_count", "cpu"] == samples[f"{name}_bucket", "cpu", "+Inf"] == 3
        assert samples[f"{name}_sum", "cpu"] > 0


async def test_crashes_are_counted():
    async with open_session(fragile(), isolation="process") as session:
        assert scrape(session)["crashes_total",] == 0
        with pytest.raises(InferenceError):
            await session.run(DEADLY)
        assert scrape(session)["crashes_total",] == session.stats().crashes > 0


async def test_each_request_has_one_outcome():
    options = {"workers": 1, "batching": False, "max_queue": 1, "overflow": "reject"}
    endless = np.float32([[1e12]])
    async with open_session(onnx_models.slow(), **options) as session:
        running = asyncio.create_task(session.run(endless))
        await asyncio.sleep(0)
        while session.stats().queued:
            await asyncio.sleep(0.001)
        with pytest.raises(DeadlineError):
            await session.run(endless, timeout=0.001)
        queued = asyncio.create_task(session.run(endless))
        await asyncio.sleep(0)
        with pytest.raises(QueueFullError):
            await session.run(endless)
        assert scrape(session)["queued_requests",] == 1
        queued.cancel()
        running.cancel()
        await asyncio.wait([queued, running])
    outcomes = {key[1]: n for key, n in scrape(session).items() if key[0] == "requests_total"}
    assert outcomes == {"completed": 0, "failed": 0, "expired": 1, "cancelled": 2, "rejected": 1}

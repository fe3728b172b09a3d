"""The statistics of sessions and of a server, as Prometheus metrics."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import Metric, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from asyncnnfw import Session
from asyncnnfw.serve._traffic import BOUNDS, Traffic

# For each histogram of a device's statistics: the metric's name and its help text.
_HISTOGRAMS = {
    "batch_size": ("asyncnnfw_batch_size_rows", "Rows in each engine run."),
    "queue_time": ("asyncnnfw_queue_time_seconds", "Time spent waiting for a worker."),
    "compute_time": ("asyncnnfw_compute_time_seconds", "Time spent running on a worker."),
}


class Collector(registry.Collector):
    """Reports sessions, by the value of their ``model`` label, to a Prometheus registry.

    The mapping and the sessions' ``stats()`` are read at each scrape, so requests pay nothing.
    """

    __module__ = "asyncnnfw.serve"

    def __init__(self, sessions: Mapping[str, Session]) -> None:
        self._sessions = sessions

    def collect(self) -> Iterator[Metric]:
        models = {name: session.stats() for name, session in list(self._sessions.items())}

        requests = CounterMetricFamily(
            "asyncnnfw_requests", "Requests that have ended.", labels=["model", "outcome"]
        )
        depth = GaugeMetricFamily(
            "asyncnnfw_queued_requests", "Requests waiting for a worker.", labels=["model"]
        )
        crashes = CounterMetricFamily(
            "asyncnnfw_crashes", "Worker processes that died or were killed.", labels=["model"]
        )
        for model, stats in models.items():
            outcomes = {
                "completed": stats.completed,
                "failed": stats.failed - stats.expired,
                "expired": stats.expired,
                "cancelled": stats.cancelled,
                "rejected": stats.rejected,
            }
            for outcome, count in outcomes.items():
                requests.add_metric([model, outcome], count)
            depth.add_metric([model], stats.queued)
            crashes.add_metric([model], stats.crashes)
        yield from (requests, depth, crashes)

        batching = GaugeMetricFamily(
            "asyncnnfw_batching_enabled", "1 if requests share batches.", labels=["model", "device"]
        )
        for model, stats in models.items():
            for device, device_stats in stats.devices.items():
                batching.add_metric([model, device], device_stats.batching.enabled)
        yield batching

        for field, (name, text) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(name, text, labels=["model", "device"])
            for model, stats in models.items():
                for device, device_stats in stats.devices.items():
                    histogram = getattr(device_stats, field)
                    buckets = _buckets(histogram.bounds, histogram.counts)
                    family.add_metric([model, device], buckets, histogram.total)
            yield family


def _buckets(bounds: Iterable[float], counts: Iterable[int]) -> list[tuple[str, float]]:
    return list(zip(map(floatToGoString, bounds), itertools.accumulate(counts), strict=True))


def of_traffic(protocols: Mapping[str, Traffic]) -> Iterator[Metric]:
    responses = CounterMetricFamily(
        "asyncnnfw_responses",
        "Responses, by HTTP status or gRPC code.",
        labels=["protocol", "model", "status"],
    )
    durations = HistogramMetricFamily(
        "asyncnnfw_request_duration_seconds",
        "Time from the arrival of an inference request to its response.",
        labels=["protocol", "model"],
    )
    for protocol, traffic in protocols.items():
        for model, tally in [("", traffic.other), *traffic.models.items()]:
            for status, count in list(tally.statuses.items()):
                responses.add_metric([protocol, model, str(status)], count)
            if model and tally.statuses:
                buckets = _buckets([*BOUNDS, math.inf], tally.buckets)
                durations.add_metric([protocol, model], buckets, tally.seconds)
    yield from (responses, durations)


def of_sequences(counts: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(
        "asyncnnfw_open_sequences", "Sequences whose state is kept.", labels=["model"]
    )
    for model, count in counts.items():
        family.add_metric([model], count)
    return family


def of_reloads(counts: Mapping[tuple[str, str], int]) -> Metric:
    family = CounterMetricFamily(
        "asyncnnfw_reloads", "Loads after the server's start.", labels=["model", "outcome"]
    )
    for labels, count in counts.items():
        family.add_metric(labels, count)
    return family

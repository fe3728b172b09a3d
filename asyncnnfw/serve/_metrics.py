"""Session statistics as Prometheus metrics."""

import itertools
from collections.abc import Iterator, Mapping

from prometheus_client import Metric, registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from asyncnnfw import Session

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

        for field, (name, text) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(name, text, labels=["model", "device"])
            for model, stats in models.items():
                for device, device_stats in stats.devices.items():
                    histogram = getattr(device_stats, field)
                    bounds = map(floatToGoString, histogram.bounds)
                    buckets = zip(bounds, itertools.accumulate(histogram.counts), strict=True)
                    family.add_metric([model, device], list(buckets), histogram.total)
            yield family

"""A tracer provider that lasts for one test."""

import pytest

from support.needs import package


class Spans:
    """Call it for the spans that have ended, or for those of one name."""

    def __init__(self, exporter, provider):
        self._exporter, self.provider = exporter, provider
        self.under = provider.get_tracer("test").start_as_current_span

    def __call__(self, name=None):
        return [each for each in self._exporter.get_finished_spans() if name in (None, each.name)]

    def text(self):
        return "".join(each.to_json() for each in self())


@pytest.fixture
def start_tracing(monkeypatch):
    """A function that sets the provider, and returns its Spans."""
    package("opentelemetry.sdk")
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    # OpenTelemetry lets a process set its provider once, and has no public way to undo that.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", type(trace._TRACER_PROVIDER_SET_ONCE)())

    def start():
        exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        return Spans(exporter, provider)

    return start


@pytest.fixture
def spans(start_tracing):
    return start_tracing()

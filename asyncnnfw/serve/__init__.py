"""Serves sessions over the Open Inference Protocol, and reports their metrics to Prometheus."""

from asyncnnfw._errors import needs_extra

with needs_extra("serve"):
    from asyncnnfw.serve._http.app import create_app
    from asyncnnfw.serve._metrics import Collector

__all__ = ["Collector", "create_app"]

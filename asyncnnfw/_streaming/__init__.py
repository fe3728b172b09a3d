"""Streams, sequences and pipelines.

`streams` and `wiring` need anyio, which is slow to load, so they are imported on first use.
"""

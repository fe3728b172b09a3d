"""Streams, sequences and pipelines.

The modules that need anyio, which is slow to load, are imported on first use.
"""

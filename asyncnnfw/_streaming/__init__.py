"""Streams, sequences and pipelines. The modules that need anyio are imported on first use."""

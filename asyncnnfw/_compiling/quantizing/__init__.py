"""Quantizing with the makers' tools, which run in a child process."""

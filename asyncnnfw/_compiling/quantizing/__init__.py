"""Writes int8 models, by our own rewrite or the makers' tools, and measures what they lose."""

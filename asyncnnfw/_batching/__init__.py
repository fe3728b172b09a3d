"""Finds out, at open, whether and how a model can be batched."""

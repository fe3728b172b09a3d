"""Reads a model's files and its graph, and rewrites our private copy."""

"""Runs a model at open. A trial can refute what the graph or the user says, and never proves it."""

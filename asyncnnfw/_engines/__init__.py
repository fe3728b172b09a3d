"""The engines: one module for each, choosing one, and their devices."""

"""Converts inference messages to and from arrays. It knows no transport and no status."""

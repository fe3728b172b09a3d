"""Measuring a session under load, and racing its set-ups."""

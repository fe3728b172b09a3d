"""A running pool: its requests, the event loops that wait for them, and its statistics."""

"""A model's files: reading them, telling their graphs, and rewriting our private copy."""

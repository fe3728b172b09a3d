"""Streams of tokens from a language model: `open_generator`, over csrc/generation."""

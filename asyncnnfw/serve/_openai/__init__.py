"""Serves generators, embedders and rerankers under /v1, in the manner of OpenAI's API."""

"""Tokenizers, embedders and rerankers."""

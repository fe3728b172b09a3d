"""Follows the rows of a batch through a graph, to prove that none affects another."""

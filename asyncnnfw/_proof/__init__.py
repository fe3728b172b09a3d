"""Follows the rows of a batch through a graph, to prove that none affects another.

`padding` proves in the same way that padding changes no result.
"""

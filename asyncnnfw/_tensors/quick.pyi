"""It has only functions for Cython."""

"""Compiles grammars with llguidance. The slow calls let go of the GIL."""

from libc.stdint cimport uint32_t
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef class Constraint:
    """A grammar at its start. The stream that it is given to takes it."""


cdef class Vocabulary:
    cdef unique_ptr[native.Vocabulary] vocabulary

    def __init__(self, string library, vector[string] tokens, vector[uint32_t] end_tokens):
        with nogil:
            self.vocabulary.reset(new native.Vocabulary(library, tokens, end_tokens))

    def constrain(self, string grammar):
        cdef Constraint made = Constraint.__new__(Constraint)
        with nogil:
            made.constraint = self.vocabulary.get().constrain(grammar)
        return made

"""Blocking access to a native decoder, for the trials at open."""

from libc.string cimport memcpy
from libcpp.utility cimport move
from libcpp.vector cimport vector

from asyncnnfw._engines.model cimport Runner
from asyncnnfw._generation cimport native
from asyncnnfw._native cimport fork_generation
from asyncnnfw._tensors.arrays cimport to_dtype, to_view

import numpy as np


cdef extern from "engines/direct.h" namespace "asyncnnfw" nogil:
    void dispose[T](T& owner, unsigned generation)


cdef dict ROLES = {
    "ids": <int>native.Role.ids,
    "mask": <int>native.Role.mask,
    "positions": <int>native.Role.positions,
    "has_past": <int>native.Role.has_past,
    "one": <int>native.Role.one,
    "past": <int>native.Role.past,
}
cdef dict SHARINGS = {
    "none": <int>native.Sharing.none,
    "equal_lengths": <int>native.Sharing.equal_lengths,
    "padded_left": <int>native.Sharing.padded_left,
    "padded_right": <int>native.Sharing.padded_right,
}


cdef class Decoder:
    """Runs steps on the calling thread, until a scheduler takes it over. It takes the runner."""

    def __init__(self, Runner runner not None, layout, int slots, most_tokens, int threads):
        cdef native.Layout described
        cdef native.Input given
        cdef native.CacheTensor cached
        for role, dtype, rank in layout.inputs:
            given.role = <native.Role><int>ROLES[role]
            given.dtype, given.rank = to_dtype(dtype), rank
            described.inputs.push_back(given)
        for dtype, heads, size in layout.cache:
            cached.dtype, cached.heads, cached.size = to_dtype(dtype), heads, size
            described.cache.push_back(cached)
        self.generation = fork_generation()
        self.slots = slots
        self.decoder.reset(new native.Decoder(move(runner.runner), described, slots, most_tokens))
        self.decoder.get().use_threads(threads)

    def __dealloc__(self):
        with nogil:
            dispose(self.decoder, self.generation)

    def close(self):
        """Releases the engine now, even if a traceback still refers to this object."""
        with nogil:
            dispose(self.decoder, self.generation)

    def start_over(self, method):
        """Empties the cache, and runs later steps by this method."""
        cdef native.Decoder* decoder = self.decoder.get()
        decoder.method.sharing = <native.Sharing><int>SHARINGS[method.sharing]
        decoder.method.in_place = method.in_place
        decoder.method.pieces = method.pieces
        decoder.method.filler = method.filler
        decoder.method.retraces = method.retraces
        for slot in range(self.slots):
            decoder.release(slot)

    def truncate(self, int slot, int tokens):
        """Forgets all but the first of a slot's tokens."""
        self.decoder.get().cache.set_held(slot, tokens)

    def step(self, tokens):
        """Takes the next tokens of some slots, by slot. Returns a row of logits for each."""
        cdef vector[native.Row] rows
        cdef native.Row row
        for row.slot, row.tokens in tokens.items():
            rows.push_back(row)
        cdef native.Decoder* decoder = self.decoder.get()
        with nogil:
            decoder.step(rows)
        result = np.empty((rows.size(), decoder.logits(0).size()), np.float32)
        for i in range(rows.size()):
            memcpy(to_view(result[i]).data, decoder.logits(i).data(), result[i].nbytes)
        return result

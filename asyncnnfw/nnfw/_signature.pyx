"""Reads what a TFLite or circle file says of one signature. It makes no call to onert."""

cimport numpy as cnp
from libcpp.string cimport string
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native
from asyncnnfw.nnfw cimport _onert as onert
from asyncnnfw._models.blob cimport Blob
from asyncnnfw._tensors.arrays cimport describe, to_view

import os

cnp.import_array()


cdef class SignatureInfo:
    """One signature of a file, by default its first. See csrc/engines/onert/contents.h.

    Making one raises ModelError for a file that onert would crash on or misread.
    """

    cdef onert.Contents contents
    cdef Blob blob
    cdef readonly str name
    cdef readonly tuple all_names  # The names of all the file's signatures.
    cdef readonly tuple inputs, outputs, custom_operators
    cdef readonly bint is_first, is_chained, is_opaque, has_dense_layer, has_convolution
    cdef readonly bint shapes_may_follow_data

    def __init__(self, Blob blob not None, package="", str name=""):
        cdef string folder = os.fsencode(package), key = name.encode()
        with nogil:
            self.contents = onert.inspect(blob.blob.get()[0], folder, key)
        self.blob = blob
        cdef onert.Graph* graph = &self.contents.graph
        self.name = graph.signature.decode("utf-8", "replace")
        self.all_names = tuple([each.decode("utf-8", "replace") for each in graph.signatures])
        self.inputs = tuple([describe(spec) for spec in graph.inputs])
        self.outputs = tuple([describe(spec) for spec in graph.outputs])
        self.custom_operators = tuple([
            each.decode("utf-8", "replace") for each in graph.custom_operators
        ])
        self.is_first = graph.subgraph == 0
        self.is_chained, self.is_opaque = self.contents.is_chained, self.contents.is_opaque
        self.has_dense_layer, self.has_convolution = graph.has_dense_layer, graph.has_convolution
        self.shapes_may_follow_data = graph.shapes_may_follow_data

    def moved_first(self):
        """Returns a copy of the file in which this signature's graph comes first."""
        cdef Blob moved = Blob.__new__(Blob)
        with nogil:
            moved.blob = onert.with_graph_first(self.blob.blob, self.contents.graph)
        return moved

    def check_indices(self, arrays):
        """Refuses Gather indices out of range. The arrays are contiguous, and fit the inputs."""
        cdef vector[native.TensorView] views = vector[native.TensorView](len(arrays))
        for i, array in enumerate(arrays):
            views[i] = to_view(array)
        with nogil:
            onert.check_indices(self.contents.graph, views)

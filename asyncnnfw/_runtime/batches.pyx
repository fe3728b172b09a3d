"""Merges, splits and compares batches outside a pool, with the very code that its workers use."""

from libc.stdint cimport int64_t
from libc.string cimport memcpy
from libcpp.memory cimport make_shared
from libcpp.optional cimport optional
from libcpp.string cimport string
from libcpp.vector cimport vector

from asyncnnfw cimport _native as native
from asyncnnfw._runtime cimport scheduler
from asyncnnfw._runtime.calls cimport exception_for
from asyncnnfw._tensors.arrays cimport take_array, to_dtype, to_shape, view_or_copy

import numpy as np

from asyncnnfw._errors import InputError


cdef int axis_of(layout, axis):
    return axis if layout.has_rows and axis is not None else native.kNoAxis


cdef vector[scheduler.Trim] trims_of(int output, sources):
    cdef vector[scheduler.Trim] trims
    cdef scheduler.Trim trim
    for (i, trim.axis), (trim.source.input, trim.source.axis) in sources.items():
        if i == output:
            trims.push_back(trim)
    return trims


cdef vector[scheduler.Tie] ties_of(pairs):
    cdef vector[scheduler.Tie] ties
    cdef scheduler.Tie tie
    for (tie.first.input, tie.first.axis), (tie.second.input, tie.second.axis) in pairs:
        ties.push_back(tie)
    return ties


cdef vector[scheduler.Bound] bounds_of(ranges):
    cdef vector[scheduler.Bound] bounds
    cdef scheduler.Bound bound
    for (bound.at.input, bound.at.axis), sizes in ranges.items():
        bound.least, bound.most = sizes[0], min(sizes[-1], 1 << 62)
        bounds.push_back(bound)
    return bounds


cdef set_layout(scheduler.BatchLayout& out, layout):
    cdef scheduler.InputLayout* entry
    out.inputs.resize(len(layout.inputs))
    for i, info in enumerate(layout.inputs):
        entry = &out.inputs[i]
        entry.dtype = to_dtype(info.dtype)
        entry.shape = to_shape(info.shape)
        entry.axis = axis_of(layout, layout.input_axes[i])
        entry.same_rows = layout.same_rows[i]
        entry.per_row = layout.has_rows and i in layout.per_row
        entry.padded = i in layout.padding.values
        if entry.padded:
            value = layout.padding.values[i].tobytes()
            memcpy(entry.pad_value.data(), <const char*>value, len(value))
    out.outputs.resize(len(layout.outputs))
    for i, info in enumerate(layout.outputs):
        out.outputs[i].name = info.name.encode()
        out.outputs[i].axis = axis_of(layout, layout.output_axes[i])
        out.outputs[i].trims = trims_of(i, layout.padding.trims)
        out.outputs[i].rows = trims_of(i, layout.expected.rows)
        out.outputs[i].lengths = trims_of(i, layout.expected.lengths)
    for i, shape in enumerate(layout.padding.shapes):
        out.outputs[i].shape = to_shape(shape)
    out.ties = ties_of(layout.padding.ties)
    out.paddable_lengths = bounds_of(layout.padding.lengths)
    out.moderate_floats = layout.padding.evidence == "proved"
    out.same_rows = ties_of(layout.expected.same_rows)
    out.same_lengths = ties_of(layout.expected.same_lengths)
    out.needs_same_lengths = layout.expected.is_premise
    out.splittable = layout.splittable
    out.nan_runs_alone = layout.nan_runs_alone
    if layout.padding.mask is not None:
        out.mask = <int>layout.padding.mask


cdef set_rule(scheduler.OutputRule& out, rule):
    out.worst, out.typical, out.floor, out.noise = rule.worst, rule.typical, rule.floor, rule.noise
    out.labels, out.steps, out.usual = rule.labels, rule.steps, rule.usual
    out.scale, out.zero_point = rule.scale, rule.zero_point
    out.signs, out.is_strict = rule.signs, rule.is_strict


def device_difference(rule, expected, got):
    """Says how a device's output differs from the CPU's, or returns None if it is near enough."""
    cdef scheduler.OutputRule own
    cdef vector[native.Tensor] texts, other_texts
    cdef optional[string] found
    set_rule(own, rule)
    expected, got = np.asarray(expected, order="C"), np.asarray(got, order="C")
    cdef native.TensorView wanted = view_or_copy(expected, texts)
    cdef native.TensorView given = view_or_copy(got, other_texts)
    with nogil:
        found = scheduler.difference(own, wanted, given)
    return found.value().decode() if found.has_value() else None


cdef class Batch:
    """Requests merged into `inputs`: padded as the layout allows, and filled up to `rows` rows.

    Padding goes on to the next of `lengths`.
    """

    cdef scheduler.BatchLayout layout
    cdef vector[scheduler.Slice] slices
    cdef vector[native.Tensor] merged  # Only the shapes stay: `inputs` takes the memory.
    cdef list borrowed
    cdef readonly int64_t rows
    cdef readonly list inputs

    def __init__(self, layout, requests, int64_t rows=0, lengths=()):
        cdef vector[int64_t] ladder = lengths
        cdef scheduler.Request* request
        cdef size_t i
        set_layout(self.layout, layout)
        self.borrowed = [[np.asarray(a, order="C") for a in arrays] for arrays in requests]
        self.slices.resize(len(requests))
        for i in range(self.slices.size()):
            self.slices[i].request = make_shared[scheduler.Request]()
            request = self.slices[i].request.get()
            for array in self.borrowed[i]:
                request.inputs.push_back(view_or_copy(array, request.texts))
            if not (
                request.inputs.size() == self.layout.inputs.size()
                and self.layout.measure(request[0])
                and self.layout.compatible(self.slices[0].request.get()[0], request[0], True)
            ):
                raise InputError("the requests cannot share a batch")
            self.slices[i].rows = request.rows
            self.rows += request.rows
        self.rows = max(self.rows, rows)
        self.merged.resize(self.layout.inputs.size())
        scheduler.merge(self.layout, self.slices, self.rows, self.merged, ladder)
        self.inputs = [take_array(self.merged[i]) for i in range(self.merged.size())]

    def split(self, outputs):
        """Returns each request's outputs. Raises InferenceError if they cannot be told apart."""
        cdef vector[native.TensorView] views
        cdef vector[native.Tensor] texts
        cdef scheduler.Request* request
        cdef size_t i
        for array in outputs:
            views.push_back(view_or_copy(array, texts))
        scheduler.split(self.layout, self.slices, self.rows, self.merged, views)
        results = []
        for i in range(self.slices.size()):
            if self.slices[i].error.has_value():
                raise exception_for(self.slices[i].error.value())
            request = self.slices[i].request.get()
            results.append([take_array(request.outputs[k]) for k in range(request.outputs.size())])
            request.outputs.clear()
        return results

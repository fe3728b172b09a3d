from libcpp.vector cimport vector

from asyncnnfw._runtime cimport scheduler


cdef set_layout(scheduler.BatchLayout& out, layout)

cdef vector[scheduler.Bound] bounds_of(ranges)

cdef set_rule(scheduler.OutputRule& out, rule)

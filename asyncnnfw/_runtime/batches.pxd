from asyncnnfw._runtime cimport scheduler


cdef set_layout(scheduler.BatchLayout& out, layout)

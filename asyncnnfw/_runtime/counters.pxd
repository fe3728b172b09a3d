from asyncnnfw._runtime cimport scheduler


cdef class Counters:
    cdef scheduler.Stats stats


cdef dict work(scheduler.DeviceStats& device)

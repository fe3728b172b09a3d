cdef class Target:
    cdef readonly str path
    cdef readonly bytes raw_path, query
    cdef tuple model  # An inference has its model's name and version here.
    cdef bint is_health_check


cdef class Exchange:
    cdef readonly double began
    cdef readonly bytes method
    cdef readonly str version
    cdef readonly Target target
    cdef list fields  # Headers' names and values alternate here, as they came.
    cdef bytes json_size  # This is the value of Inference-Header-Content-Length.
    cdef bint is_encoded, wants_timing
    cdef bytes url  # One that was refused before it had a target has what had come of its URL.
    cdef readonly object observation  # A small inference has none, unless something asks for it.
    cdef public object body
    cdef bint keep_alive
    cdef object error  # This is set if it was refused while being read. It may lack its head.
    cdef public object on_disconnect
    cdef object budget, own_claim

    cpdef claim(self)
    cpdef release(self)


cdef class Reader:
    cdef list ready
    cdef Exchange partial
    cdef double deadline  # More of the partial request must have come by this time.
    cdef bint stopped  # No request can follow one that was refused, or asked to be the last.
    cdef object budget, token, send_continue, parser, feed_data
    cdef Py_ssize_t max_header_bytes, overhead
    cdef long long max_body_bytes
    cdef double read_timeout
    cdef bytes url, upgrade, last_url
    cdef Target last_target
    cdef list fields

    cdef new_parser(self)
    cdef feed(self, data)
    cdef refuse(self, error)
    cdef close(self)
    cdef too_long(self)
    cdef Target read_target(self)
    cdef read_headers(self, Exchange exchange)
    cdef decline_upgrade(self, Exchange exchange)

from asyncnnfw.serve._http.reader cimport Exchange, Reader


cdef class ServerState:
    cdef readonly set connections
    cdef readonly dict waiting
    cdef public bint keeps_alive
    cdef public bytes date
    cdef object limits, budget, token, answer


cdef class Connection:
    cdef ServerState shared
    cdef Reader reader
    cdef Exchange current
    cdef object socket, loop, transport, unread, can_write, client
    cdef bint is_open, lost, paused, blocked, ending
    cdef double deadline  # It limits each wait for the client, except that for a request's rest.

    cdef pause(self)
    cdef advance(self)
    cdef wait_for_a_request(self)
    cpdef write_head(self, int status, bytes headers, list body)
    cpdef write(self, data)
    cpdef finish(self)

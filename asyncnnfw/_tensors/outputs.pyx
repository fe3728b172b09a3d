cimport cython
from cpython.object cimport PyTypeObject

from asyncnnfw._tensors.timing import Timing


@cython.auto_pickle(False)
cdef class Names:
    def __init__(self, names, positions):
        self.names = tuple(names)
        self.positions = dict(positions)


@cython.final
@cython.freelist(256)
@cython.no_gc
cdef class Outputs:
    """A model's outputs as NumPy arrays, by position or by name. They belong to the caller.

    Iteration and unpacking give the arrays; ``keys()`` and ``in`` use the names. To make one, give
    `arrays`, a mapping from each name to its array.
    """

    def __init__(self, arrays):
        self.arrays = tuple(arrays.values())
        self.names = Names(arrays, {name: position for position, name in enumerate(arrays)})

    @property
    def timing(self):
        """Where the request's time went. It is None if no session made these outputs."""
        if self.device is None:
            return None
        return Timing(self.queued, self.computed, self.batch_size, self.device)

    def __len__(self):
        return len(self.arrays)

    def __iter__(self):
        return iter(self.arrays)

    def __contains__(self, name):
        return isinstance(name, str) and name in self.names.positions

    def __getitem__(self, key):
        if isinstance(key, str):
            if key not in self.names.positions:
                raise KeyError(f"no output is called {key!r}; the names are {self.names.names}")
            key = self.names.positions[key]
        return self.arrays[key]

    def keys(self):
        return self.names.names

    def values(self):
        return self.arrays

    def items(self):
        return tuple(zip(self.names.names, self.arrays))

    def __reduce__(self):
        names = self.names.names, self.names.positions
        timing = self.queued, self.computed, self.batch_size, self.device
        return Outputs, ({},), (self.arrays, names, timing)

    def __setstate__(self, state):
        self.arrays, self.names = state[0], Names(*state[1])
        if len(state) > 2:  # Earlier releases stored no timing.
            self.queued, self.computed, self.batch_size, self.device = state[2]

    def __repr__(self):
        parts = [f"{name!r}: {array.dtype}{list(array.shape)}" for name, array in self.items()]
        return f"<Outputs {', '.join(parts)}>"


(<PyTypeObject*>Outputs).tp_name = "asyncnnfw.Outputs"  # The path that pickles name.

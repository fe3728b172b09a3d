cimport cython
from cpython.object cimport PyTypeObject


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
        return Outputs, ({},), (self.arrays, (self.names.names, self.names.positions))

    def __setstate__(self, state):
        self.arrays, names = state
        self.names = Names(*names)

    def __repr__(self):
        parts = [f"{name!r}: {array.dtype}{list(array.shape)}" for name, array in self.items()]
        return f"<Outputs {', '.join(parts)}>"


(<PyTypeObject*>Outputs).tp_name = "asyncnnfw.Outputs"  # The path that pickles name.

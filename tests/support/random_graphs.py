"""Random graphs that run at every batch size, and may or may not keep their rows apart.

A size is an integer in which the primes ROWS and LENGTH stand for the two dynamic sizes. The steps
here know no file format: random_onnx.py and random_tflite.py write the operators.
"""

import math
import random
from typing import NamedTuple

import numpy as np

ROWS, LENGTH = 1009, 1013
END = 2**31 - 1


class Tensor(NamedTuple):
    id: object
    shape: tuple
    dtype: type = np.float32

    @property
    def rank(self):
        return len(self.shape)


def factors(size):
    found = []
    for prime in ROWS, LENGTH, 2, 3:
        while size and size % prime == 0:
            found.append(prime)
            size //= prime
    return found + [size] * (size > 1)


def is_plain(size):
    return size % ROWS != 0 and size % LENGTH != 0


def changed(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class RandomGraph:
    """`fixed` is the number of rows that the file spells out, or None."""

    def __init__(self, seed, fixed):
        self.random, self.values, self.fixed = (
            random.Random(seed),
            np.random.default_rng(seed),
            fixed,
        )
        self.declared = []

    def make(self):
        shape = [self.pick(1, 2, 3, 4, 6) for _ in range(self.pick(0, 1, 1, 2, 2, 3))]
        if shape and self.chance(0.3):
            shape[0] = LENGTH
        shape.insert(self.pick(0, 0, 0, len(shape) > 0), ROWS)
        x = self.source = self.declare("x", shape)
        self.earlier = [x]
        if self.chance(0.25):
            self.earlier.append(self.declare("other", shape))
            x = self.binary(self.pick("add", "mul"), *self.earlier)
        self.flag = self.declare("flag", [1], bool) if self.chance(0.2) else None
        for _ in range(self.random.randint(1, 6)):
            result = self.random.choice(self.steps())(x)
            plain = result and math.prod(self.actual(size, 2) for size in result.shape)
            if result and 0 < result.rank <= 5 and plain < 2000:
                self.earlier.append(x := result)
        return self.finish(self.with_rows_apart(x))

    def steps(self):
        return [
            *[self.refold] * 5,
            *[self.permute] * 3,
            *self.keeping_steps(),
            *(self.add_constant, self.join_earlier, self.sum_up, self.cut, self.roll, self.shift),
            *(self.stack, self.halve, self.repeat, self.widen, self.look_up, self.own_largest),
            *(self.by_coordinates, self.project, self.attend, self.use_size, self.count, self.best),
            *(self.fill_beside, self.choose, self.iterate, self.convolve, self.drop_axis),
            *[self.relabel] * bool(self.fixed),
        ]

    def keeping_steps(self):
        """Those that keep the shape, and need nothing but their operand."""
        return [self.activate, self.normalize, self.accumulate, self.centre, self.flip]

    # Choices

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, share):
        return self.random.random() < share

    def axis(self, x):
        """More often than not, one without the rows."""
        safe = [axis for axis, size in enumerate(x.shape) if size % ROWS]
        return self.random.choice(safe if safe and self.chance(0.7) else range(x.rank))

    def actual(self, size, dynamic=None):
        """With `dynamic` for each size that is not fixed. None if that is needed and not given."""
        real = {ROWS: self.fixed or dynamic, LENGTH: dynamic}
        parts = [real.get(factor, factor) for factor in factors(abs(size))]
        return None if None in parts else math.prod(parts) * int(np.sign(size))

    def declare(self, name, shape, dtype=np.float32):
        names = {ROWS: self.fixed or "n", LENGTH: "t"}
        self.declared.append((tuple(names.get(size, size) for size in shape), dtype))
        return self.input(name, tuple(shape), dtype)

    def weights(self, shape):
        array = self.values.standard_normal([self.actual(size) for size in shape], np.float32)
        return self.constant(array)._replace(shape=tuple(shape))

    def integers(self, values):
        return self.constant(np.array(values, self.integer))

    def sizes(self, sizes):
        """A vector of them, computed from the input's shape where they are dynamic."""
        if None not in (actual := [self.actual(size) for size in sizes]):
            return self.integers(actual)
        parts = []
        for size in sizes:
            dynamic = [factor for factor in factors(abs(size)) if not self.actual(factor)]
            part = self.integers([self.actual(size // math.prod(dynamic))])
            for factor in dynamic:
                part = self.binary("mul", self.size_of(self.source, factor), part)
            parts.append(part)
        return self.concatenate(parts, 0)

    def size_of(self, x, size):
        return self.gather(self.shape_of(x), self.integers([x.shape.index(size)]), 0)

    def scalar(self, size):
        return self.reshape(self.sizes([size]), ())

    def reshape(self, x, shape):
        target = list(shape)
        if target and self.chance(0.5):
            target[self.random.randrange(len(target))] = -1
        return self.reshape_to(x, self.sizes(target), tuple(shape))

    def binary(self, name, a, b):
        return self.elementwise(name, [a, b], np.broadcast_shapes(a.shape, b.shape))

    def along(self, vector, x, axis):
        return self.reshape(vector, (x.shape[axis], *[1] * (x.rank - axis - 1)))

    def with_rows_apart(self, x):
        while (count := sum(factors(size).count(ROWS) for size in x.shape)) > 1:
            axes = [axis for axis, size in enumerate(x.shape) if size % ROWS == 0]
            x = self.reduce(x, self.random.choice(axes), True)
        if count == 0:
            rows = self.source
            for axis, size in reversed(list(enumerate(rows.shape))):
                rows = rows if size == ROWS else self.reduce(rows, axis, False)
            x = self.reshape(x, (1, math.prod(x.shape)))
            return self.binary("add", x, self.along(rows, x._replace(shape=(ROWS, 1)), 0))
        axis = next(axis for axis, size in enumerate(x.shape) if size % ROWS == 0)
        if x.shape[axis] == ROWS:
            return x
        parts = self.random.sample([ROWS, x.shape[axis] // ROWS], 2)
        return self.reshape(x, changed(x.shape, axis, *parts))

    # Steps. Each gives None if it does not suit the tensor.

    def refold(self, x):
        parts = []
        for size in x.shape:
            parts += self.random.sample(own := factors(size), len(own))
        if self.chance(0.15):
            self.random.shuffle(parts)
        cuts = sorted(self.random.choices(range(len(parts) + 1), k=self.pick(0, 1, 1, 2, 2, 3)))
        edges = zip([0, *cuts], [*cuts, len(parts)], strict=True)
        return self.reshape(x, [math.prod(parts[start:end]) for start, end in edges])

    def relabel(self, x):
        """In a file with fixed sizes, nothing tells the rows from another axis of their size."""
        swapped = {ROWS: self.fixed, self.fixed: ROWS}
        return x._replace(shape=tuple(swapped.get(size, size) for size in x.shape))

    def permute(self, x):
        return self.transpose(x, self.random.sample(range(x.rank), x.rank))

    def activate(self, x):
        return self.elementwise(self.pick("tanh", "neg", "abs"), [x], x.shape)

    def normalize(self, x):
        return self.softmax(x, self.axis(x))

    def accumulate(self, x):
        return self.cumsum(x, self.axis(x))

    def centre(self, x):
        return self.binary(self.pick("sub", "max"), x, self.reduce(x, self.axis(x), True))

    def flip(self, x):
        return self.reverse(x, self.axis(x))

    def add_constant(self, x):
        shape = [size if self.actual(size) and self.chance(0.6) else 1 for size in x.shape]
        bias = self.weights(shape[self.random.randrange(x.rank) :])
        if self.chance(0.3):
            ones = np.ones([self.actual(size) for size in bias.shape], np.float32)
            bias = self.constant(ones)._replace(shape=bias.shape)
        return self.binary(self.pick("add", "mul"), x, bias)

    def join_earlier(self, x):
        other = self.random.choice(self.earlier)
        pairs = zip(x.shape[::-1], other.shape[::-1], strict=False)
        if all(a == b or 1 in (a, b) for a, b in pairs):
            return self.binary(self.pick("add", "mul", "max"), x, other)
        if math.prod(other.shape) == math.prod(x.shape):
            return self.binary("add", x, self.reshape(other, x.shape))
        return None

    def sum_up(self, x):
        return self.reduce(x, self.axis(x), self.chance(0.5))

    def cut(self, x):
        size = x.shape[axis := self.axis(x)]
        if not is_plain(size):
            start, end, length = self.pick((0, 1, 1), (-1, END, 1), (0, size, size), (0, END, size))
            return self.slice(x, axis, start, end, length)
        start = self.random.randrange(size)
        end = self.random.randint(start + 1, size)
        return self.slice(x, axis, start - size * self.chance(0.3), end, end - start)

    def roll(self, x):
        if (size := x.shape[axis := self.axis(x)]) == 1:
            return None
        parts = [self.slice(x, axis, 1, END, size - 1), self.slice(x, axis, 0, 1, 1)]
        return self.concatenate(parts, axis)

    def shift(self, x):
        size = x.shape[axis := self.axis(x)]
        return self.slice(self.pad(x, axis), axis, 0, self.pick(-1, size), size)

    def stack(self, x):
        others = [each for each in self.earlier if each.shape == x.shape]
        return self.concatenate([self.activate(x), self.pick(x, *others)], self.axis(x))

    def halve(self, x):
        axes = [axis for axis, size in enumerate(x.shape) if size % 2 == 0]
        return self.binary("sub", *self.split(x, self.random.choice(axes))) if axes else None

    def repeat(self, x):
        repeats = changed([1] * x.rank, self.random.randrange(x.rank), self.pick(2, 2, 3, ROWS))
        return self.tile(x, repeats)

    def widen(self, x):
        axis = self.random.randint(0, x.rank)
        x = self.unsqueeze(x, axis)
        return self.expand(x, changed(x.shape, axis, self.pick(2, 3, ROWS)))

    def drop_axis(self, x):
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
        return self.squeeze(x, self.random.choice(axes)) if axes else None

    def look_up(self, x):
        size = x.shape[axis := self.axis(x)]
        if self.chance(0.3):
            return self.gather(x, self.range(size), axis)
        places = self.values.integers(0, self.actual(size, 1), self.pick((), (2,), (2, 2)))
        return self.gather(x, self.integers(places), axis)

    def own_largest(self, x):
        """Indexes the flattened tensor, as CLIP's text encoder does, but not always rightly."""
        count, width = x.shape[0], math.prod(x.shape[1:])
        x = self.reshape(x, (count, width))
        stride = self.pick(width, width, width, 1)
        starts = self.binary("mul", self.range(count), self.scalar(stride))
        offsets = self.pick(self.argmax(x, 1), self.integers(self.pick(0, 0, 1, -1)))
        places = self.binary("add", starts, offsets)
        flat = self.pick(x, x, self.transpose(x, [1, 0]))
        return self.gather(self.reshape(flat, (count * width,)), places, 0)

    def by_coordinates(self, x):
        if x.rank < 2:
            return None
        y = x
        while y.rank > 2:
            y = self.reduce(y, 2, False)
        columns = [self.range(x.shape[0]), self.argmax(y, 1)]
        if self.chance(0.2):
            columns[0] = self.pick(
                self.reverse(columns[0], 0), self.binary("sub", *columns[:1] * 2)
            )
        return self.gather_nd(x, self.concatenate([self.unsqueeze(c, 1) for c in columns], 1))

    def project(self, x):
        if x.rank < 2 or not self.actual(x.shape[-1]):
            return None
        return self.matmul(x, self.weights((x.shape[-1], self.pick(2, 3, x.shape[-1]))))

    def attend(self, x):
        if x.rank < 2:
            return None
        keys = self.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return self.matmul(self.softmax(self.matmul(x, keys), x.rank - 1), x)

    def use_size(self, x):
        size = self.size_of(x, x.shape[self.axis(x)])
        if self.chance(0.5):
            size = self.binary(self.pick("add", "sub", "max", "div"), size, self.integers([2]))
        return self.binary("mul", x, self.to_float(size))

    def count(self, x):
        numbers = self.to_float(self.range(x.shape[axis := self.axis(x)]))
        return self.binary("add", x, self.along(numbers, x, axis))

    def best(self, x):
        axis = self.axis(x)
        return self.top(x, axis) if self.chance(0.5) else self.to_float(self.argmax(x, axis))

    def fill_beside(self, x):
        """As a class token or a first state is put beside each row."""
        shape = changed(
            x.shape, axis := self.axis(x), x.shape[axis] if x.shape[axis] % ROWS == 0 else 1
        )
        if not is_plain(x.shape[axis]) and shape[axis] == 1:
            return None
        token = self.weights([size if is_plain(size) else 1 for size in shape])
        made = self.pick(self.fill(shape), self.expand(token, shape))
        if all(map(self.actual, shape)) and self.chance(0.5):
            made = self.weights(shape)
        return self.concatenate([made, x], axis)

    def limit(self, x):
        """An integer of one element, from the rows' values, from a size, or a constant."""
        if self.chance(0.25):
            return self.argmax(self.reshape(x, (1, math.prod(x.shape))), 1)
        return self.pick(self.size_of(x, x.shape[self.axis(x)]), self.integers([self.pick(1, 2)]))

    def choose(self, x):
        condition = self.flag or self.greater(self.limit(x), self.integers([1]))
        return self.branch(condition, x, *self.random.choices(self.keeping_steps(), k=2))

    def iterate(self, x):
        turns = self.binary("min", self.limit(x), self.integers([3]))
        return self.loop(turns, x, self.random.choice(self.keeping_steps()))

    # The shapes of operators' results

    def transpose(self, x, order):
        return self.emit_transpose(x, order, tuple(x.shape[axis] for axis in order))

    def reduce(self, x, axis, keep):
        shape = changed(x.shape, axis, *[1] * keep)
        return self.emit_reduce(self.pick("sum", "max", "mean"), x, axis, keep, shape)

    def concatenate(self, parts, axis):
        shape = changed(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.emit_concatenate(parts, axis, shape)

    def gather(self, x, places, axis):
        return self.emit_gather(x, places, axis, changed(x.shape, axis, *places.shape))

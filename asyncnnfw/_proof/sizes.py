"""Sizes that are not known until a request comes, and the arithmetic on them.

A size is an integer, or an integer times some symbols. One symbol is the number of rows. Whatever
does not fit that form, such as a sum, becomes a new symbol that remembers only whether it depends
on the number of rows. So a conclusion holds for batches of every size, not just for those tried.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

_serials = itertools.count()
_MOST_SYMBOLS = 12  # In one product, which repeated squaring would otherwise grow without end.
_LARGEST = 1 << 63


class Symbol(NamedTuple):
    serial: int
    uses_rows: bool
    signed: bool
    """Whether it may be negative."""


class Product(NamedTuple):
    factor: int
    symbols: tuple[Symbol, ...]  # They are sorted, and there is at least one.


Size = int | Product


def unknown(*, signed: bool = False, uses_rows: bool = False) -> Product:
    return Product(1, (Symbol(next(_serials), uses_rows, signed),))


def unknowns(count: int) -> list[Product]:
    return [unknown() for _ in range(count)]


ROWS = unknown(uses_rows=True)


def uses_rows(size: object) -> bool:
    return type(size) is Product and any(symbol.uses_rows for symbol in size.symbols)


def is_signed(size: object) -> bool:
    if type(size) is Product:
        return size.factor < 0 or any(symbol.signed for symbol in size.symbols)
    return isinstance(size, int | float) and size < 0


@functools.lru_cache(4096)
def derived(how: str, *operands: object, signed: bool = False) -> Product:
    """Stands for a calculation that is not followed. The same one gives the same symbol."""
    return unknown(signed=signed, uses_rows=any(map(uses_rows, operands)))


def _parts(size: Size) -> tuple[int, tuple[Symbol, ...]]:
    return (size, ()) if isinstance(size, int) else size


def _size(factor: int, symbols: Iterable[Symbol]) -> Size:
    ordered = tuple(sorted(symbols))
    if len(ordered) > _MOST_SYMBOLS or abs(factor) >= _LARGEST:
        return unknown(signed=True, uses_rows=any(symbol.uses_rows for symbol in ordered))
    return Product(factor, ordered) if ordered and factor else factor


def product(*sizes: Size) -> Size:
    parts = [_parts(size) for size in sizes]
    return _size(math.prod(p[0] for p in parts), (symbol for p in parts for symbol in p[1]))


def quotient(size: Size, divisor: Size) -> Size | None:
    """Returns None unless it is sure to divide evenly."""
    (factor, symbols), (by_factor, by_symbols) = _parts(size), _parts(divisor)
    left = list(symbols)
    for symbol in by_symbols:
        if symbol not in left:
            return None
        left.remove(symbol)
    return _size(factor // by_factor, left) if by_factor and factor % by_factor == 0 else None


def per_row(size: Size) -> Size | None:
    """Returns what the number of rows is multiplied by in this size, if it is such a multiple."""
    rest = quotient(size, ROWS)
    return None if rest == 0 or uses_rows(rest) else rest


def total(*sizes: Size) -> Size:
    terms: dict[tuple[Symbol, ...], int] = {}
    for factor, symbols in map(_parts, sizes):
        if factor < 0 and symbols:  # Lengths that are taken to be equal must not cancel out.
            return derived("sum", *sizes, signed=True)
        terms[symbols] = terms.get(symbols, 0) + factor
    left = [_size(factor, symbols) for symbols, factor in sorted(terms.items()) if factor]
    if len(left) > 1:
        return derived("sum", *left, signed=any(map(is_signed, left)))
    return left[0] if left else 0


def common(a: Size, b: Size) -> Size:
    """Returns the size of an axis on which two tensors meet, where one of them may be 1.

    Two lengths that meet are taken to be equal, and the older symbol stands for both.
    """
    if a == 1 or b == 1:
        return b if a == 1 else a
    if uses_rows(a) or uses_rows(b):
        return a if uses_rows(a) else b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    return min(a, b, key=lambda size: size.symbols[-1])

"""Elementwise operators that graphs also use on shapes and indices, whose values we follow."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncnnfw._proof import sizes
from asyncnnfw._proof.operation import Operation
from asyncnnfw._proof.rules.combining import broadcast
from asyncnnfw._proof.sizes import Product
from asyncnnfw._proof.values import Index, Value, is_small, objects


def _remainder(a: Any, b: Any) -> Any:
    if a % b and min(a, b) < 0:  # Formats differ on which way that division rounds.
        raise ArithmeticError
    return a % b


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, float) or isinstance(b, float):
        return a / b
    return (a - _remainder(a, b)) // b


_CALCULATIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"]
    },
    "div": _divide,
    "floordiv": operator.floordiv,
    "mod": _remainder,
    "min": min,
    "max": max,
    "floor": lambda a: type(a)(math.floor(a)),
    "ceil": lambda a: type(a)(math.ceil(a)),
    "not": operator.not_,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
}


def _calculate(name: str, *operands: Any) -> Any:
    if name == "where" and not isinstance(operands[0], Product):
        return operands[1 if operands[0] else 2]
    if not any(isinstance(operand, Product) for operand in operands):
        try:
            result = _CALCULATIONS[name](*operands)
            # Only what float32 and int32 hold exactly is sure to be the engine's result too.
            if result * 256 % 1 == 0 and abs(result) < 2 ** (15 if type(result) is float else 31):
                return result
        except (ArithmeticError, LookupError, ValueError):
            pass
        return sizes.unknown(signed=True)
    whole = [int(n) if isinstance(n, float) and n.is_integer() else n for n in operands]
    if (result := _calculate_on_sizes(name, whole)) is not None:
        return result
    signed = name in ("neg", "sub") or any(map(sizes.is_signed, whole))
    return sizes.derived(name, *operands, signed=signed)


def _calculate_on_sizes(name: str, operands: Sequence[Any]) -> Any:
    if any(isinstance(operand, float) for operand in operands):
        return None
    a, b = operands[0], operands[-1]
    if name == "add" or (name == "sub" and isinstance(b, int)):
        return sizes.total(a, b if name == "add" else -b)
    if name == "mod" and sizes.quotient(a, b) is not None:
        return 0
    if name in ("mul", "div", "floordiv"):
        return sizes.product(a, b) if name == "mul" else sizes.quotient(a, b)
    if name in ("floor", "ceil") and sizes.per_row(a):
        return a
    if name in ("min", "max", "where") and all(n == b for n in operands[name == "where" :]):
        return b
    size, number = (a, b) if isinstance(b, int) else (b, a)
    if not isinstance(number, int) or sizes.is_signed(size) or len(operands) != 2:
        return None
    least = 1 if size == sizes.ROWS else 0
    if name in ("eq", "ne") and number < least:
        return name == "ne"
    return size if name == "max" and number <= least else None


def arithmetic(name: str) -> Callable[[Operation], Value]:
    def rule(op: Operation) -> Value:
        values = op.all_data()
        result = broadcast(op, values)
        if (
            not result.rows
            and is_small(result.shape)
            and any(v.numbers is not None for v in values)
        ):
            numbers: list[Any] = [value.numbers_or_symbols() for value in values]
            if all(array is not None for array in numbers):
                each = zip(*(array.flat for array in np.broadcast_arrays(*numbers)), strict=True)
                shape: Any = result.shape
                result.numbers = objects([_calculate(name, *operands) for operands in each], shape)
        if name in ("add", "mul") and len(values) == 2 and any(value.index for value in values):
            a, b = sorted(values, key=lambda value: (not value.indexes_rows, not value.index))
            result.index = _scaled(a, b) if name == "mul" else _shifted(a, b)
            if result.index:
                op.indices_followed.append(a)
        return result

    return rule


def _only_number(value: Value) -> Any:
    return value.numbers.item() if value.numbers is not None and value.numbers.size == 1 else None


def _scaled(a: Value, b: Value) -> Index | None:
    factor = _only_number(b)
    if a.index and a.index[1:] == (1, False, False) and isinstance(factor, int | Product):
        return None if sizes.uses_rows(factor) else Index(sizes.product(a.index.stride, factor), 1)
    return None


def _shifted(a: Value, b: Value) -> Index | None:
    if not a.index or a.index.first_column or b.indexes_rows:
        return None
    if _only_number(b) == 0:
        return a.index
    if a.index.stride == 0:
        return None
    limit = b.index.limit if b.index else None
    offsets = [] if b.numbers is None else list(b.numbers.flat)
    if offsets and all(isinstance(offset, int) for offset in offsets):
        if min(offsets) < 0:
            return None
        limit = max(offsets) + 1
    if a.index.limit != 1:
        limit = None
    return Index(a.index.stride, limit, a.index.from_values or b.rows is not None)


def cast(op: Operation, kind: str) -> Value:
    """`kind` is "i" for int32 or int64, "f" for float32 or float64, "b" for bool, or any other."""
    x = op.data(0)
    result = Value(x.shape, x.rows)
    if kind == "i" and x.index:
        result.index = x.index
        op.indices_followed.append(x)
    if x.numbers is None or kind not in "ifb":
        return result

    def convert(number: Any) -> Any:
        if isinstance(number, Product):
            if kind == "b":
                return number == sizes.ROWS or sizes.derived("bool", number)
            return number
        return {"i": int, "f": float, "b": bool}[kind](number)

    if all(isinstance(n, Product) or math.isfinite(n) for n in x.numbers.flat):
        result.numbers = objects([convert(number) for number in x.numbers.flat], x.numbers.shape)
    return result


def cast_like(op: Operation) -> Value:
    x = op.data(0)
    op.use(1, "shape")
    # The type is not known, but it changes neither 0 nor 1, and a size still counts the rows.
    kept = x.numbers is not None and all(
        isinstance(number, Product) or number in (0, 1) for number in x.numbers.flat
    )
    return Value(x.shape, x.rows, x.numbers if kept else None)

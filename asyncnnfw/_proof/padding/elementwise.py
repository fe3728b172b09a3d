"""Operators that treat each element alone. They carry the tail's values along."""

from collections.abc import Callable
from dataclasses import replace

from asyncnnfw._proof.padding import bounds
from asyncnnfw._proof.padding.bounds import DISTANCES, ELEMENTWISE, ZERO, Bounds
from asyncnnfw._proof.padding.follow import PaddingRule, Step
from asyncnnfw._proof.padding.values import LENGTH, Padded, Places, aligned
from asyncnnfw._proof.values import Rows, Value

_COMPARISONS = {"eq", "ge", "gt", "le", "lt", "ne"}
_BOOLEAN = {*_COMPARISONS, "and", "isnan", "not", "or"}
_CASTS: dict[str, Callable[[Bounds], Bounds]] = {
    "b": bounds.truth,
    "f": lambda x: x,
    "i": bounds.to_integer,
    "half": bounds.to_half,
    "narrow": lambda x: bounds.to_integer(x, Bounds.of(0, 127)),
}


def broadcast(result: Value, values: list[Padded]) -> tuple[list[Rows], list[Bounds]]:
    """Returns the result's padded axes, and each operand's bounds over those."""
    rank = result.rank
    folds, each = aligned([(value, range(rank - value.rank, rank)) for value in values])
    return [fold.on(range(rank).index(axis)) for axis, fold in folds.items()], each  # type: ignore[arg-type]


def elementwise(how: Callable[..., Bounds], *positions: int) -> PaddingRule:
    def rule(op: Step) -> Padded:
        result = op.shapes()[0]
        folds, each = broadcast(result, op.operands(*positions))
        return Padded.like(result, folds, how(*each))

    return rule


def arithmetic(name: str) -> PaddingRule:
    def rule(op: Step) -> Padded:
        result, values = op.shapes()[0], op.operands()
        folds, each = broadcast(result, values)
        if (
            name in (*_COMPARISONS, "sub")
            and len(folds) == 2
            and all(v.places is Places.OWN for v in values)
        ):
            each = [ZERO, DISTANCES]
        padded = Padded.like(result, folds, ELEMENTWISE[name](*each))
        padded.is_bool = name in _BOOLEAN or (name == "where" and values[1].is_bool)
        for a, b in (values, values[::-1]) if name in ("add", "mul") else ():
            padded.places = padded.places or _places(op, name, a, b, len(folds))
        if name == "sub" and all(map(_is_length, values)) and result.numbers is not None:
            padded.numbers = result.numbers.copy()
            padded.numbers.fill(0)
        return padded

    return rule


def _is_length(value: Padded) -> bool:
    return value.numbers is not None and all(number == LENGTH for number in value.numbers.flat)


def _places(op: Step, name: str, a: Padded, b: Padded, padded_axes: int) -> Places | None:
    if name == "mul" and _is_length(b) and a.places is Places.WHOLE:
        op.indices_followed.append(b)
        return Places.STARTS
    if name == "add" and a.places is Places.OWN and padded_axes == 1 and not b.folds:
        if b.places is Places.STARTS:
            op.indices_followed.append(b)
            return Places.FLAT
        if b.bounds.is_zero:
            return Places.OWN
    return None


def bitwise(name: str) -> PaddingRule:
    def rule(op: Step) -> Padded:
        logical = all(value.is_bool for value in op.operands())
        result = (arithmetic(name) if logical else elementwise(bounds.tame))(op)
        assert isinstance(result, Padded)
        return result

    return rule


def cast(op: Step, kind: str) -> Padded:
    """`kind` is a key of _CASTS, or any other for a type that is not known."""
    (x,) = op.operands(0)
    how = _CASTS.get(kind, lambda x: bounds.union(bounds.to_half(x), _CASTS["narrow"](x)))
    result = replace(Padded.like(op.shapes()[0], x.folds, how(x.bounds)), is_bool=kind == "b")
    if kind == "i":
        result.places = x.places
        op.indices_followed += [x] * bool(x.places)
    return result


def cast_like(op: Step) -> Padded:
    x, like = op.operands()
    if like.is_bool:
        return cast(op, "b")
    whole = bounds.either(x.bounds.size > bounds.LARGE, x.bounds, bounds.to_integer(x.bounds))
    return Padded.like(op.shapes()[0], x.folds, bounds.union(bounds.to_half(x.bounds), whole))


def with_parameters(how: Callable[..., Bounds]) -> PaddingRule:
    """Makes the rule of an operator whose operands after the first are not padded."""

    def rule(op: Step) -> list[Padded]:
        x, *others = op.operands()
        return op.apart(how(x.bounds, *(other.overall for other in others)))

    return rule


def clip(op: Step) -> Padded:
    result = op.shapes()[0]
    folds, (x, *given) = broadcast(result, op.operands())
    for position, name, how in (1, "min", bounds.maximum), (2, "max", bounds.minimum):
        limit = op.attribute(name)
        if op.has(position) or limit is not None:
            x = how(x, given.pop(0) if op.has(position) else Bounds.of(float(limit)))
    return Padded.like(result, folds, x)


def triangle(op: Step) -> Padded:
    (x,), (shift,) = op.operands(0), op.integers(1) if op.has(1) else [0]
    ends = [Rows(x.rank - 2), Rows(x.rank - 1)]
    if any(fold.axis >= x.rank - 2 and fold not in ends for fold in x.folds):
        return op.apart()[0]
    distances = DISTANCES if list(x.folds[-2:]) == ends else bounds.ORDINARY
    kept = ELEMENTWISE["ge" if op.attribute("upper", 1) else "le"](distances, Bounds.of(shift))
    result = Padded.like(Value(x.shape), x.folds, bounds.where(kept, x.bounds, ZERO))
    return replace(result, is_bool=x.is_bool)

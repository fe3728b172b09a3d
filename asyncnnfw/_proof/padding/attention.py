"""Attention as one operator, in the forms that exporters and optimizers write."""

from collections.abc import Sequence

import numpy as np

from asyncnnfw._proof.operation import UnfollowedError
from asyncnnfw._proof.padding import bounds
from asyncnnfw._proof.padding.along import is_mask, weights_along
from asyncnnfw._proof.padding.bounds import DISTANCES, ZERO, Bounds
from asyncnnfw._proof.padding.follow import WORKS_ALONG, Step
from asyncnnfw._proof.padding.values import Padded, Places, UnsafeError
from asyncnnfw._proof.values import Rows

_HIDDEN = Bounds.of(-np.inf)


def _over(value: Padded, query_axis: int | None, key_axis: int | None) -> Bounds:
    """Returns its bounds by the query's part and the key's. No other axis may be padded."""
    axes = [
        axis if axis is None or axis < -value.rank else value.axis(axis)
        for axis in (query_axis, key_axis)
    ]
    if not {*value.folds} <= {Rows(axis) for axis in axes if axis is not None}:
        raise UnsafeError(WORKS_ALONG)
    return value.bounds.map(
        lambda end: end.reshape([3 if axis in value.axes else 1 for axis in axes])
    )


def _attend(
    op: Step,
    operands: Sequence[Padded],
    axes: Sequence[int],
    biases: Sequence[Bounds],
    causal: object = False,
) -> Padded:
    """Takes the query, key and value, the axis of each that has its places, and what masks add."""
    query, key, value = operands
    if any(op.node.outputs[1:]) or len(key.folds) != len(value.folds):
        raise UnfollowedError
    scores = bounds.tame(_over(query, axes[0], None), _over(key, None, axes[1]))
    wanted = scores.low.shape
    for bias in biases:
        scores = bounds.add(scores, bias)
    if scores.low.shape != wanted or (causal and wanted[0] != wanted[1]):
        raise UnsafeError("lines up the padded axis with one that is not padded")
    if causal and key.folds:
        scores = bounds.where(bounds.less(ZERO, DISTANCES), _HIDDEN, scores)
    weights = weights_along(scores, 1) if key.folds else bounds.tame(scores)
    terms = bounds.multiply(weights, _over(value, None, axes[2]))
    if key.folds and not bounds.in_head(terms.part(1, bounds.TAIL).is_zero):
        raise UnsafeError("may multiply padding that is not finite")
    known = bounds.tame(terms.part(1, slice(None))).map(np.squeeze)
    return Padded.like(op.shapes()[0], query.folds, known)


def _bias(op: Step, position: int) -> list[Bounds]:
    """Takes a mask of queries by keys, which either is boolean or is added to the scores."""
    if not op.has(position):
        return []
    (mask,) = op.operands(position)
    known = _over(mask, -2, -1)
    return [bounds.where(known, ZERO, _HIDDEN) if mask.is_bool else known]


def _key_mask(op: Step, position: int) -> list[Bounds]:
    """Takes a mask of ONNX Runtime's, which has a 0 for each key to hide, or counts the others."""
    if not op.has(position):
        return []
    (mask,) = op.operands(position)
    if mask.places is Places.COUNT and mask.rank == 1:
        shown = Bounds.of([[1, 0, 0]], [[1, 1, 0]])
    elif mask.rank in (2, 3) and mask.overall.low >= 0:
        shown = _over(mask, None if mask.rank == 2 else -2, -1)
    else:
        raise UnfollowedError
    return [bounds.where(shown, ZERO, Bounds.of(op.attribute("mask_filter_value", -10_000)))]


def _only(op: Step, positions: Sequence[int], plain: Sequence[int] = ()) -> None:
    """Refuses any other operand, such as a cache. Those in `plain` may be given, but not padded."""
    for position in filter(op.has, range(len(op.inputs))):
        if position not in positions and (position not in plain or op.inputs[position].folds):
            raise UnfollowedError


def scaled_dot_product(op: Step, causal: object, plain: Sequence[int] = ()) -> Padded:
    _only(op, range(4), plain)
    if op.attribute("softcap") or (causal and plain and op.has(3) and op.inputs[3].folds):
        raise UnfollowedError  # OpenVINO ignores the mask of a causal one.
    biases = [] if causal and plain else _bias(op, 3)
    return _attend(op, op.operands(0, 1, 2), [-2] * 3, biases, causal)


def packed(op: Step) -> Padded:
    """Follows com.microsoft's Attention, which makes its own queries, keys and values."""
    quantized = op.node.kind.endswith("QAttention")
    _only(op, (0, 5) if quantized else (0, 3, 5), (1, 2, 3, 4, 6, 7) if quantized else (1, 2))
    biases = _key_mask(op, 5) if quantized else _key_mask(op, 3) + _bias(op, 5)
    return _attend(op, op.operands(0, 0, 0), [1] * 3, biases)


def multi_head(op: Step) -> Padded:
    _only(op, (0, 1, 2, 4, 5), [3])
    operands = op.operands(0, 1 if op.has(1) else 0, 2 if op.has(2) else int(op.has(1)))
    axes = [2 if value.rank == 4 else 1 for value in operands]
    return _attend(op, operands, axes, _key_mask(op, 4) + _bias(op, 5))


def embed(op: Step) -> list[Padded]:
    """Follows EmbedLayerNormalization, whose second result counts the mask's tokens."""
    ids, *others = op.operands(0, 1, 7, 8)
    if any(value.folds != (Rows(1),) for value in (ids, *others)):
        raise UnfollowedError
    _only(op, (0, 1, 7, 8), range(2, 7))
    embedded, counts, _ = op.shapes()
    result = Padded.like(embedded, ids.folds, bounds.ORDINARY)
    counted = Padded.like(counts, (), Bounds.of(0, bounds.LARGE))
    if op.has(7) and not is_mask(op.inputs[7]):
        raise UnsafeError(WORKS_ALONG)
    counted.places = Places.COUNT if op.has(7) else None
    return [result, counted, result]


def rotate(op: Step) -> Padded:
    """Follows a rotary embedding, whose angles or positions have their places on axis 1."""
    x, *others = op.operands()
    own = Rows(x.rank - 2)
    if not {*x.folds} <= {own} or any(
        value.folds not in ((), (Rows(1),) * len(x.folds)) for value in others
    ):
        raise UnsafeError(WORKS_ALONG)
    if x.folds and not any(value.folds for value in others):
        raise UnfollowedError
    return Padded.like(
        op.shapes()[0], x.folds, bounds.tame(x.bounds, *(value.bounds for value in others))
    )

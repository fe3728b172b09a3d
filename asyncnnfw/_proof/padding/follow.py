"""Applies a rule to each node, and checks that the length is nowhere that it does not say."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from asyncnnfw._proof import sizes
from asyncnnfw._proof.follow import UNFOLLOWED, Follower, Scope, listed
from asyncnnfw._proof.operation import ImpossibleError, Operation, UnfollowedError
from asyncnnfw._proof.padding.bounds import ANY, Bounds
from asyncnnfw._proof.padding.values import LENGTH_BOUND, Padded, UnsafeError, has_plain_numbers
from asyncnnfw._proof.values import Finding, Value

USES_LENGTH = "uses the length as a number"
WORKS_ALONG = "works along the padded axis"


class Step(Operation):
    """One node with its operands, as a rule for padding is given it."""

    around: "PaddedScope"
    inputs: list[Any]

    def operands(self, *positions: int) -> list[Padded]:
        return [self.inputs[i] for i in positions or range(len(self.inputs)) if self.has(i)]

    def shapes(self) -> list[Value]:
        """Applies the rule for rows with no rows, for its results' shapes and numbers alone."""
        bare = Operation(self.node, self.inputs, self.around)
        results = listed(self.around.follower.rules[self.node.kind](bare))
        if bare.doubt or any(value.doubt for value in results[: len(self.node.outputs)]):
            raise UnfollowedError
        self.uses |= {i: use for i, use in bare.uses.items() if use in ("sizes", "shape")}
        return results

    def apart(self, bounds: Bounds = ANY) -> list[Padded]:
        """Shows by the rule for rows that the node treats each padded place alone.

        Where operands have several padded axes, those are paired in order, as `bounds` has them.
        """
        count = max((len(value.folds) for value in self.operands()), default=0)
        if any(0 < len(value.folds) < count for value in self.operands()):
            raise UnfollowedError
        runs = [self._with_rows_on(turn, count) for turn in range(max(count, 1))]
        results = []
        for values in zip(*runs, strict=True):
            folds = [value.rows for value in values if value.rows]
            if len(folds) != count:
                raise UnsafeError(WORKS_ALONG if count else USES_LENGTH)
            result = Padded.like(values[0], folds, bounds)
            for fold in folds:
                result.shape = result.with_size(fold.axis, fold.size)
            results.append(result)
        return results

    def _with_rows_on(self, turn: int, count: int) -> list[Value]:
        others = sizes.unknowns(count)

        def as_rows(value: Padded) -> Value:
            if not value.folds:
                return value
            result = Value(value.shape, value.folds[turn])
            for other, (axis, outer, inner, _) in zip(others, value.folds, strict=True):
                if axis != value.folds[turn].axis:
                    result.shape = result.with_size(axis, sizes.product(outer, other, inner))
            return result

        inputs = [value and as_rows(value) for value in self.inputs]
        paths = Scope.apply(self.around, Operation(self.node, inputs, self.around))
        results = paths[0][: len(self.node.outputs)] if len(paths) == 1 else []
        if any(value.fault for value in results):
            raise UnsafeError(WORKS_ALONG if count else USES_LENGTH)
        if not results or any(value.doubt for value in results):
            raise UnfollowedError
        return results

    def needs_length(self, least: int = 1, most: int = 1 << 62) -> None:
        """Notes a premise: a request of any other length is not padded."""
        own = self.around.follower.lengths
        self.around.follower.lengths = range(max(own.start, least), min(own.stop, most + 1))


PaddingRule = Callable[[Step], Padded | Sequence[Padded]]


class PaddedScope(Scope):
    follower: "PaddingFollower"

    def find(self, name: str) -> Padded:
        value = super().find(name)
        if value is not None and not isinstance(value, Padded):
            value = self.values[name] = Padded.of_plain(value)
        return value

    def apply(self, operation: Operation) -> list[list[Value]]:
        step = Step(node := operation.node, list(operation.inputs), self)
        fault = next((value.fault for value in step.operands() if value.fault), None)
        try:
            if not fault:
                return [self._results(step)]
        except UnsafeError as unsafe:
            fault = Finding(f"{node} {unsafe}")
        except (ImpossibleError, *UNFOLLOWED):
            fault = Finding(f"{node} has no rule for padding that covers this use")
        return [[Padded((), fault=fault)] * len(node.outputs)]

    def _results(self, step: Step) -> list[Value]:
        if step.node.bodies or any(key.endswith("body") for key in step.node.attributes):
            raise UnfollowedError
        rule = self.follower.padding_rules.get(step.node.kind, Step.apart)
        results: list[Any] = listed(rule(step))[: len(step.node.outputs)]
        if any(step.node.outputs[len(results) :]):
            raise UnfollowedError
        has_numbers = all(result.numbers is not None for result in results)
        for position, value in enumerate(step.inputs):
            if not value or value in step.indices_followed or position in step.uses:
                continue
            if value.places in LENGTH_BOUND or (value.counts_rows and not has_numbers):
                raise UnsafeError(USES_LENGTH)
        for result in results:
            padded = [(axis, n) for axis, n in enumerate(result.shape) if sizes.uses_rows(n)]
            if padded != [(fold.axis, fold.size) for fold in result.folds]:
                raise UnsafeError("has a size that follows the length, but is not the length")
            if result.numbers is not None and not result.constant and has_plain_numbers(result):
                result.bounds = Padded.of_plain(result).bounds
        return results


@dataclass
class PaddingFollower(Follower):
    padding_rules: Mapping[str, PaddingRule] = field(default_factory=dict)
    lengths: range = range(1, 1 << 62)

    @property
    def scope(self) -> type[Scope]:
        return PaddedScope

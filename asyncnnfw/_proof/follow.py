"""Follows the rows through a graph, one node at a time, and checks what each rule concludes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from asyncnnfw._models.graph import MAX_NESTING, Graph, ModelGraph, Node
from asyncnnfw._models.rewrites.lifting import Edit
from asyncnnfw._proof.operation import ImpossibleError, Operation, UnfollowedError
from asyncnnfw._proof.rules.engines import DEVIATIONS
from asyncnnfw._proof.sizes import ROWS, Size, unknown, uses_rows
from asyncnnfw._proof.values import Rows, Value

T = TypeVar("T")

_MOST_PATHS = 16
_MOST_AXES = 32
# What a rule raises on operands or attributes that its operator does not take.
UNFOLLOWED = (
    UnfollowedError,
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)


class Paths(list[list[Value]]):
    """A rule's result where the outputs' ranks or rows depend on a branch: one list for each."""


Rule = Callable[[Operation], Value | Sequence[Value] | Paths]


class TooComplexError(Exception):
    """The graph nests, branches or repeats too much to be followed in reasonable time."""


@dataclass
class Follower:
    model: ModelGraph
    rules: Mapping[str, Rule]
    most_steps: int
    fixed_rows: int | None = None
    """What the inputs declare on their batch axes, unless that is dynamic."""
    edits: list[Edit] | None = None
    """Given a list, it assumes and collects the edits that would lift `fixed_rows` of 1."""
    batch_name: str | None = None
    """The file's name for the number of rows."""
    wanted_sizes: dict[Size, int] = field(default_factory=dict)
    """For a dynamic size, a value that some weights need it to have."""
    engine: str = ""
    """The engine that will run the model, and its kinds of device, as in "litert gpu cpu"."""
    kinds: set[str] = field(default_factory=set)  # The operators that it has met.
    steps: int = 0
    depth: int = 0

    @property
    def scope(self) -> "type[Scope]":
        return Scope

    def follow(self, inputs: Sequence[Value]) -> list[list[Value]]:
        return self.run(self.model.main, inputs, None, {})

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > self.most_steps:
            raise TooComplexError

    def run(
        self,
        graph: Graph,
        arguments: Sequence[Value],
        outer: "Scope | None",
        attributes: Mapping[str, Any],
    ) -> list[list[Value]]:
        """Returns the outputs of each path that can give any."""
        if self.depth > MAX_NESTING:
            raise TooComplexError
        values = dict(zip(graph.inputs, arguments, strict=False))
        scopes = [self.scope(self, graph, values, outer, attributes)]
        self.spend(1)
        self.depth += 1
        try:
            for node in graph.order:
                scopes = [after for scope in scopes for after in scope.advance(node)]
                if len(scopes) > _MOST_PATHS:
                    raise TooComplexError
        finally:
            self.depth -= 1
        return [[scope.find(name) for name in graph.outputs] for scope in scopes]


class Scope:
    """The tensors of one graph, along one path through its branches. It is a rule's `Context`."""

    def __init__(
        self,
        follower: Follower,
        graph: Graph,
        values: dict[str, Value],
        outer: "Scope | None",
        attributes: Mapping[str, Any],
    ) -> None:
        self.follower, self.graph, self.values, self._outer = follower, graph, values, outer
        self.attributes = attributes
        self.fixed_rows = follower.fixed_rows
        self.wanted_sizes = follower.wanted_sizes
        self.edits = follower.edits if graph is follower.model.main else None

    def run(self, body: Graph, arguments: Sequence[Value]) -> list[list[Value]]:
        return self.follower.run(body, arguments, self, self.attributes)

    def function(self, name: str) -> Graph | None:
        return self.follower.model.functions(name)

    def find(self, name: str) -> Value:
        if name not in self.values:
            if name not in self.graph.constants and self._outer:
                return self._outer.find(name)
            self.values[name] = Value.of_constant(self.graph.constants[name])
        return self.values[name]

    def advance(self, node: Node) -> list["Scope"]:
        """Returns the scopes after the node: none if it cannot run, or several if paths part."""
        self.follower.spend(1 + (len(node.inputs) + len(node.outputs)) // 8)
        operation = Operation(node, [self.find(n) if n else None for n in node.inputs], self)
        # An engine prefers its own operator to a function of the same name.
        is_call = node.kind not in self.follower.rules and self.function(node.kind)
        paths = self._call(operation) if is_call else self.apply(operation)
        scopes = [self._fork() for _ in paths[1:]] + [self] * bool(paths)
        for scope, outputs in zip(scopes, paths, strict=True):
            scope.values.update(zip(node.outputs, outputs, strict=False))
        return scopes

    def _fork(self) -> "Scope":
        self.follower.spend(len(self.values) // 256)
        return type(self)(
            self.follower, self.graph, dict(self.values), self._outer, self.attributes
        )

    def _call(self, operation: Operation) -> list[list[Value]]:
        body = self.function(operation.node.kind)
        assert body is not None
        given = {name: operation.attribute(name) for name in operation.node.attributes}
        attributes = {**body.defaults, **{k: v for k, v in given.items() if v is not None}}
        arguments: list[Any] = [*operation.inputs, *[None] * len(body.inputs)]
        return self.follower.run(body, arguments, None, attributes)

    def apply(self, operation: Operation) -> list[list[Value]]:
        node, rule = operation.node, self.follower.rules.get(operation.node.kind)
        try:
            if rule is None:
                raise UnfollowedError
            result = rule(operation)
            paths = result if isinstance(result, Paths) else [listed(result)]
            if any(
                any(node.outputs[len(outputs) :]) or any(v.rank > _MOST_AXES for v in outputs)
                for outputs in paths
            ):
                raise UnfollowedError
            self._check_engine(operation, paths)
        except ImpossibleError:
            if not (operation.guessed or any(v and (v.fault or v.doubt) for v in operation.inputs)):
                return []
            return [self._guess(operation, known=True)]
        except UNFOLLOWED:
            return [self._guess(operation, known=rule is not None)]
        _check_operands(operation)
        for outputs in paths:
            _check_results(operation, outputs[: len(node.outputs)])
        return [_marked(operation, outputs, operation.guessed) for outputs in paths]

    def _check_engine(self, operation: Operation, paths: Sequence[Sequence[Value]]) -> None:
        kind, (name, *devices) = operation.node.kind, self.follower.engine.split(" ")
        self.follower.kinds.add(kind)
        for key in name, *(f"{name} {device}" for device in devices):
            deviates = DEVIATIONS.get(key, {}).get(kind)
            for outputs in paths if deviates else ():
                if deviates and any(v.rows for v in outputs) and deviates(operation, outputs[0]):
                    how = f"does not keep the rows apart on {key}"
                    operation.mixes(how, "use another engine or device", in_shape=True)

    def _guess(self, operation: Operation, known: bool) -> list[Value]:
        """Guesses the outputs of a node that is not followed, so later ones can still refuse."""
        operation.doubts("is used in a way that cannot be followed" if known else "has no rule")
        given = [value for value in operation.inputs if value]
        given += [
            self.find(name) for body in operation.node.bodies for name in body.outer_names if name
        ]
        if known:
            _check_operands(operation, parameters=False)
        operation.inputs, operation.uses = given, {}
        source = next((value for value in given if value.rows), None)
        outputs = []
        for name in operation.node.outputs:
            declared = self.graph.declared(name)
            if declared is None:
                declared = (None,) * (source or next(iter(given), Value(()))).rank
            shape: list[Size] = [n if isinstance(n, int) else unknown() for n in declared]
            rows = None
            if source and source.rows:
                shape = shape or [1]
                batch_name = self.follower.batch_name
                named = batch_name and batch_name in declared
                axis = declared.index(batch_name) if named else source.rows.axis
                rows = Rows(min(axis, len(shape) - 1))
                shape[rows.axis] = ROWS
            outputs.append(Value(tuple(shape), rows))
        return _marked(operation, outputs, guessed=True)


def listed(result: Value | Sequence[Any]) -> list[Value]:
    return [result] if isinstance(result, Value) else list(result)


def _check_operands(operation: Operation, parameters: bool = True) -> None:
    """Finds the operands that depend on the rows in a way that the rule did not take up."""
    for position, value in enumerate(operation.inputs):
        use = operation.uses.get(position)
        if value is None or use in ("shape", "passed") or (use is None and not parameters):
            continue
        if use != "data" and value.rows:
            what = "a shape" if use == "sizes" else "an operand that all rows share"
            operation.mixes(f"takes {what} from the rows' values", in_shape=True)
        elif use is None and value.counts_rows:
            operation.mixes("depends on the number of rows", in_shape=True)
        elif parameters and value.indexes_rows and value not in operation.indices_followed:
            operation.misaligns("depends on each row's place in the batch")


def _check_results(operation: Operation, outputs: Sequence[Value]) -> None:
    """Makes sure that the rows, and their number, are nowhere that the outputs do not say."""
    if "passed" in operation.uses.values():
        return  # The outputs are a body's, whose own nodes have been checked.
    data = [v for i, v in enumerate(operation.inputs) if v and operation.uses.get(i) == "data"]
    counts, has_rows = any(v.counts_rows for v in data), any(v.rows for v in data)
    for output in outputs:
        rows = output.rows
        if counts and output.numbers is None:
            operation.misaligns("depends on the number of rows")
        elif has_rows and not rows:
            operation.mixes("combines the rows")
        elif rows and output.shape[rows.axis : rows.axis + 1] != (rows.size,):
            operation.misaligns("changes the number of rows")
        elif sum(map(uses_rows, output.shape)) > bool(rows):
            operation.misaligns("has a size that depends on the number of rows")


def _marked(operation: Operation, outputs: Sequence[Value], guessed: bool) -> list[Value]:
    """Marks the outputs with the findings on the node, and on the way to its operands."""
    fault, doubt = None, None
    in_shape = operation.fault is not None and operation.fault.in_shape
    for position, value in enumerate(operation.inputs):
        use = operation.uses.get(position)
        if value is None or use == "passed":
            continue
        doubt = doubt or value.doubt
        if value.fault and (use != "shape" or value.fault.in_shape):
            fault = fault or value.fault
            in_shape |= value.fault.in_shape or use != "data"
    fault, doubt = fault or operation.fault, doubt or operation.doubt
    if fault and (in_shape or _has_new_sizes(operation, outputs)):
        fault = fault._replace(in_shape=True)
    marked = []
    for output in outputs:
        if fault or doubt or guessed:
            output = replace(
                output,
                fault=fault or output.fault,
                doubt=doubt or output.doubt,
                guessed=guessed or output.guessed,
            )
            if fault:
                output.rows = output.index = output.numbers = None
        marked.append(output)
    return marked


def _has_new_sizes(operation: Operation, outputs: Sequence[Value]) -> bool:
    """Once the rows are lost, a rule cannot tell whether a size that it makes up follows them."""
    given = {size for value in operation.inputs if value for size in value.shape}
    return any(not isinstance(n, int) and n not in given for v in outputs for n in v.shape)


def table(*groups: tuple[str, T], prefix: str = "") -> dict[str, T]:
    """Gives each of several operators, whose names have spaces between them, the same rule."""
    return {prefix + name: rule for names, rule in groups for name in names.split()}

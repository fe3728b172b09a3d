"""What a rule is given: one node with its operands, and the means to report on it.

The default is safe. An operand is a parameter unless the rule asks for it as data, and a parameter
that depends on the rows in any way is a fault.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from asyncnnfw._models.graph import Graph, Node, Reference
from asyncnnfw._models.rewrites.lifting import Edit, How
from asyncnnfw._proof.sizes import Size
from asyncnnfw._proof.values import Finding, Value

ADVICE = "export the model with that step done for each row alone, or moved out of the model"

Use = Literal["sizes", "data", "shape", "passed"]


class UnfollowedError(Exception):
    """The rule does not cover this use of its operator."""


class ImpossibleError(Exception):
    """No engine can run the node on operands of these ranks, so no result comes this way."""


class Context(Protocol):
    """What an operation needs of the graph that it is in."""

    graph: Graph
    fixed_rows: int | None
    edits: list[Edit] | None
    attributes: Mapping[str, Any]
    wanted_sizes: dict[Size, int]

    def run(self, body: Graph, arguments: Sequence[Value]) -> list[list[Value]]: ...
    def function(self, name: str) -> Graph | None: ...


class Operation:
    def __init__(self, node: Node, inputs: Sequence[Value | None], around: Context) -> None:
        self.node = node
        self.inputs = inputs
        self.around = around
        self.guessed = any(value.guessed for value in inputs if value)
        self.uses: dict[int, Use] = {}
        self.indices_followed: list[Value] = []
        self.fault: Finding | None = None
        self.doubt: Finding | None = None

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def use(self, position: int, use: Use) -> Value:
        value = self.parameter(position)
        self.uses[position] = use
        return value

    def data(self, position: int) -> Value:
        """Takes an operand that may hold rows. The rule must say where they go."""
        return self.use(position, "data")

    def all_data(self, *positions: int) -> list[Value]:
        """Takes each operand that is given at these positions, or by default at any."""
        return [self.data(i) for i in positions or range(len(self.inputs)) if self.has(i)]

    def parameter(self, position: int) -> Value:
        """Takes an operand that all rows share, such as weights."""
        value = self.inputs[position]
        if value is None:
            raise UnfollowedError
        return value

    def sizes(self, position: int) -> list[Any]:
        """Takes an operand's values as sizes. The rule must account for any that count the rows."""
        numbers = self.use(position, "sizes").numbers_or_symbols()
        if numbers is None:
            raise UnfollowedError
        return list(numbers.flat)

    def integers(self, position: int) -> list[int]:
        numbers = self.parameter(position).numbers
        if numbers is None or not all(isinstance(number, int) for number in numbers.flat):
            raise UnfollowedError
        return list(numbers.flat)

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.node.attributes.get(name)
        if isinstance(value, Reference):
            value = self.around.attributes.get(value.name)
        return default if value is None else value

    def option(self, name: str, position: int) -> Any:
        """Takes integers that are an attribute in some versions, and an operand in others."""
        return self.integers(position) if self.has(position) else self.attribute(name)

    def mixes(self, how: str, advice: str = ADVICE, *, in_shape: bool = False) -> None:
        """Reports that the node carries data from one row to another."""
        if self.fault is None:
            self.fault = Finding(f"{self.node} {how}", advice, in_shape)
        elif in_shape:
            self.fault = self.fault._replace(in_shape=True)

    def misaligns(self, how: str) -> None:
        """Reports a fault that rests on exact shapes, and is only a doubt if they are guessed."""
        if self.guessed:
            self.doubts("cannot be followed")
        else:
            self.mixes(how)

    def doubts(self, how: str) -> None:
        self.doubt = self.doubt or Finding(f"{self.node} {how}")

    def along(self, value: Value, axes: Sequence[int], verb: str) -> None:
        if value.rows and value.rows.axis in map(value.axis, axes):
            self.mixes(f"{verb} the rows")

    @property
    def fixed_rows(self) -> int | None:
        """The number of rows that the file's constants spell out, if this node may rely on it."""
        rows = self.around.fixed_rows
        return None if rows == 1 and self.around.edits is None else rows

    def lift(
        self,
        operand: int,
        how: How,
        position: int,
        length: int,
        values: Sequence[int] = (),
    ) -> None:
        """Notes the edit that this use of `fixed_rows` needs, where the model is being lifted."""
        if self.around.edits is not None:
            self.around.edits.append(
                Edit(self.node.place, operand, how, position, length, tuple(values))
            )

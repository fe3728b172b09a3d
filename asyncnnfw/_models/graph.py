"""A model's graph, in one form for every file format. It holds no copy of the weights."""

import functools
import graphlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from asyncnnfw._tensors.dtypes import Array

Declared = tuple[int | str | None, ...]
"""A shape as a file gives it. A dynamic size is its name, or None if it has no name."""

MAX_NESTING = 32


class Constant(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Array | None]
    """Gives None where the values are not plain numbers, or are stored elsewhere."""


ABSENT = Constant((), lambda: None)
"""Stands for an optional input. Only requests that leave it out can share a batch."""


def values_of(raw: bytes | memoryview, dtype: str, shape: tuple[int, ...]) -> Array | None:
    """Returns None if the bytes are not all there, as when they are stored in another file."""
    whole = memoryview(raw).nbytes == math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(raw, dtype).reshape(shape) if whole else None


class Reference(NamedTuple):
    """In a function's body, stands for an attribute of the node that calls the function."""

    name: str


@dataclass(eq=False, slots=True)
class Node:
    kind: str
    """The operator. Outside ONNX's own domain it is "domain:name"."""
    name: str
    inputs: Sequence[str]
    """An operand that is left out is ""."""
    outputs: Sequence[str]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    version: int = 0
    bodies: Sequence["Graph"] = ()
    """The attributes that are graphs and can read the tensors around this node."""
    place: int = 0  # Its position among its graph's nodes in the file.

    def __str__(self) -> str:
        name = self.name or next(iter(self.outputs), "")
        return f"{self.kind.rpartition(':')[2][:60]} ({name[-80:]!r})"


@dataclass(eq=False)
class Graph:
    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Sequence[Node]
    constants: Mapping[str, Constant] = field(default_factory=dict)
    declared: Callable[[str], Declared | None] = lambda _: None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For a function, the attributes that a caller may leave out."""

    def __post_init__(self) -> None:
        for place, node in enumerate(self.nodes):
            node.place = place

    @functools.cached_property
    def makers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def order(self) -> Sequence[Node]:
        """The nodes, each after those that it reads from. Engines take files in any order."""
        makers = self.makers
        needs = {
            node: [makers[name] for name in reads(node) if name in makers] for node in self.nodes
        }
        if all(maker.place < node.place for node in needs for maker in needs[node]):
            return self.nodes
        return list(graphlib.TopologicalSorter(needs).static_order())

    @functools.cached_property
    def outer_names(self) -> set[str]:
        own = {*self.inputs, *self.constants, *(n for node in self.nodes for n in node.outputs)}
        return {*self.outputs, *(name for node in self.nodes for name in reads(node))} - own


def reads(node: Node) -> Sequence[str]:
    if not node.bodies:
        return node.inputs
    return [*node.inputs, *(name for body in node.bodies for name in body.outer_names)]


@dataclass(frozen=True)
class ModelGraph:
    operators: Literal["onnx", "tflite", "openvino", "aten"]
    main: Graph
    functions: Callable[[str], Graph | None] = lambda _: None
    """The graphs that nodes can call: ONNX's by the node's kind, and TFLite's by number."""
    names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """In IR, the names that each tensor answers to."""

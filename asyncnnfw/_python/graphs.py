"""Reads an exported program as a graph that the proofs can follow."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node as Step

from asyncnnfw._models.graph import Constant, Declared, Graph, ModelGraph, Node
from asyncnnfw._proof import sizes
from asyncnnfw._python import aten
from asyncnnfw._python.copies import memory_of

BATCH = "batch"
# Each wraps a graph, which is its last argument before the operands.
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
_OF_SHAPES = ("_assert_tensor_metadata", "sym_numel", "sym_size")
# These may return their operand itself in a run, and yet a copy in the trace.
_MAYBE_COPIES = ("alpha_dropout", "contiguous", "dropout", "feature_dropout", "flatten", "reshape")
_ONNX_VERSION = 21


class _Node(Node):
    def __str__(self) -> str:
        return self.name


def read(program: torch.export.ExportedProgram, rows: Sequence[int | None]) -> ModelGraph:
    """`rows` has the batch axis of each tensor that the program takes."""
    reader = Reader(program, rows)
    if reader.is_incomplete and reader.may_decompose:
        # This takes seconds. It also turns writes to views into new tensors.
        with contextlib.suppress(Exception):
            table = torch.export.default_decompositions()
            wanted = {op: table[op] for op in list(table) if not aten.translation(op)}
            reader = Reader(program.run_decompositions(wanted), rows)
    return ModelGraph("aten", reader.graph)


def input_fakes(program: torch.export.ExportedProgram) -> dict[str, torch.Tensor]:
    """Returns the tracer's stand-ins for the input tensors, by name. Their sizes are symbols."""
    values = {step.name: step.meta.get("val") for step in program.graph.nodes}
    names = [
        s.arg.name for s in program.graph_signature.input_specs if s.kind == InputKind.USER_INPUT
    ]
    return {name: values[name] for name in names if isinstance(values.get(name), torch.Tensor)}


def stored_tensors(program: torch.export.ExportedProgram) -> dict[str, Any]:
    """Returns the weights and constants that its graph takes as arguments, by name."""
    stored = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    return {s.arg.name: stored[s.target] for s in specs if s.kind != InputKind.USER_INPUT}


class Reader:
    """Writes the nodes for each step. It is the `Writer` of the translations in aten.py."""

    def __init__(self, program: torch.export.ExportedProgram, rows: Sequence[int | None]) -> None:
        self.is_incomplete, self.may_decompose = False, True
        self._nodes: list[Node] = []
        self._constants = {name: _constant(t) for name, t in stored_tensors(program).items()}
        self._inputs = input_fakes(program)
        self._fakes: dict[str, Any] = dict(self._inputs)
        self._names: dict[Step, Any] = {}
        self._sizes: dict[tuple[Any, ...], str] = {}
        self._sharing: dict[str, list[str]] = {}  # The tensors that may be in the same memory.
        self._outdated: set[str] = set()
        self._maybe_copies: set[str] = set()
        self._label = self._unfollowed = ""
        self._places = {
            size.node.expr: (i, axis)
            for i, fake in reversed(list(enumerate(self._inputs.values())))
            for axis, size in enumerate(fake.shape)
            if not isinstance(size, int)
        }
        self._known = _equalities(next(iter(self._inputs.values())))
        batch = {size for size, (i, axis) in self._places.items() if axis == rows[i]}

        def declared(name: str) -> Declared | None:
            shape = getattr(self._fakes.get(name), "shape", None)
            return shape and tuple(
                n if isinstance(n, int) else BATCH if n.node.expr in batch else None for n in shape
            )

        given = [step.name for step in program.graph.nodes if step.op == "placeholder"]
        results = self._read(program.graph_module, given)
        specs = program.graph_signature.output_specs
        outputs = [
            name for name, s in zip(results, specs, strict=True) if name and s.target is None
        ]
        if any(spec.kind.name.startswith(("BUFFER", "PARAMETER")) for spec in specs):
            self._unfollowed = "a write to the module's state"
        if self._unfollowed:
            outputs = [self.unknown(self._unfollowed, [name]) for name in outputs]
        self.graph = Graph(list(self._inputs), outputs, self._nodes, self._constants, declared)

    def _read(self, module: torch.fx.GraphModule, arguments: Sequence[str]) -> list[Any]:
        given = iter(arguments)
        for step in module.graph.nodes:
            if step.op == "placeholder":
                self._names[step] = next(given)
            elif step.op == "output":
                return [self.tensor(x) if _is_tensor(x) else None for x in step.args[0]]
            elif step.op == "call_function":
                self._names[step] = self._call(module, step)
        raise ValueError("the graph has no output")

    def _call(self, module: torch.fx.GraphModule, step: Step) -> Any:
        name, value = _name(step), step.meta.get("val")
        path = next(reversed(step.meta.get("nn_module_stack", {}).values()), ("",))[0]
        path = path.removeprefix("module").strip(".")
        self._label = f"aten.{name}" + (f" (in {path[-80:]!r})" if path else "")
        if step.target is operator.getitem and self._names.get(step.args[0]):
            return self._names[step.args[0]][step.args[1]]
        if name in _WRAPPERS:
            body, *operands = step.args[_WRAPPERS[name] :]
            return self._read(getattr(module, body.target), [self.tensor(x) for x in operands])
        fakes = list(value) if isinstance(value, list | tuple) else [value]
        if not any(isinstance(fake, torch.Tensor) for fake in fakes):
            if name not in _OF_SHAPES and any(map(_is_tensor, step.all_input_nodes)):
                self._unfollowed = self._unfollowed or self._label  # It checks or writes values.
            return None  # A size is read from its symbols.
        given = [self.tensor(x) for x in step.all_input_nodes if _is_tensor(x)]
        try:
            result = aten.translate(self, step)
        except NotImplementedError:
            self.is_incomplete = True
            result = self.emit(f"aten:{name}", given, len(fakes))
        names = [result] if isinstance(result, str) else result
        self._fakes.update(zip(names, fakes, strict=True))
        if given:
            names = self._note_memory(step, given[0], names)
        return names if isinstance(value, list | tuple) else names[0]

    def _note_memory(self, step: Step, first: str, names: list[str]) -> list[str]:
        """A step may return views of its first operand, or write to it, and so to its views."""
        schema, sharing = (
            getattr(step.target, "_schema", None),
            self._sharing.setdefault(first, [first]),
        )
        written = [
            a for a in getattr(schema, "arguments", ()) if a.alias_info and a.alias_info.is_write
        ]
        if written and step.target is not torch.ops.aten.detach_.default:
            if written[0].name != "self" or len(written) > 1 or sharing[0] in self._constants:
                self.is_incomplete = True
                names = [
                    self.unknown(f"{self._label}, which writes to a stored tensor,", [n])
                    for n in names
                ]
            self._outdated.update(sharing)
            self._names[step.args[0]] = names[0]
        viewed = any(result.alias_info for result in getattr(schema, "returns", ()))
        if _name(step) in _MAYBE_COPIES:
            self._maybe_copies.update(names)
        if (
            viewed
            or names[0] in self._maybe_copies
            or _memory(step) == _memory(next(filter(_is_tensor, step.all_input_nodes)))
        ):
            sharing += names
            self._sharing.update(dict.fromkeys(names, sharing))
        return names

    def unknown(self, label: str, inputs: Sequence[str]) -> str:
        self._nodes.append(_Node("aten:", label, inputs, [name := f"unknown/{len(self._nodes)}"]))
        return name

    def emit(self, kind: str, inputs: Sequence[str], count: int = 1, **attributes: Any) -> Any:
        names = [f"{len(self._nodes)}/{i}" for i in range(count)]
        self._nodes.append(_Node(kind, self._label, inputs, names, attributes, _ONNX_VERSION))
        return names[0] if count == 1 else names

    def tensor(self, value: Any) -> str:
        if value is None:
            return ""
        if _is_tensor(value):
            if (name := self._names[value]) not in self._outdated:
                return str(name)
            self.is_incomplete = True
            self.may_decompose &= self._maybe_copies.isdisjoint(self._sharing[name])
            return self.unknown("a write to a view", [name])
        if isinstance(value, Step):
            return str(self.emit("Squeeze", [self.sizes([value])], axes=[0]))
        array = np.asarray(value)
        self._constants[name := f"constant/{len(self._constants)}"] = Constant(
            array.shape, lambda: array
        )
        return name

    def sizes(self, values: Sequence[Any]) -> str:
        symbolic = (x.meta["val"] if isinstance(x, Step) else x for x in values)
        key = tuple(
            x.node.expr.xreplace(self._known) if hasattr(x, "node") else x for x in symbolic
        )
        if key not in self._sizes:
            calculate = functools.partial(_calculated, key, self._places)
            self._sizes[key] = self.emit("Sizes", list(self._inputs), calculate=calculate)
        return self._sizes[key]


def _is_tensor(value: object) -> bool:
    return isinstance(value, Step) and isinstance(value.meta.get("val"), torch.Tensor)


def _name(step: Step) -> str:
    return str(getattr(step.target, "__name__", "")).partition(".")[0]


def _memory(step: Step) -> object:
    fake = step.meta["val"]
    return memory_of(fake[0] if isinstance(fake, list | tuple) else fake)


def _constant(tensor: Any) -> Constant:
    def read() -> Any:
        wider = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
        with contextlib.suppress(TypeError, RuntimeError):  # It is of a type that NumPy lacks.
            array = wider.numpy(force=True)
            return array if array.dtype.kind in "biuf" else None

    return Constant(tuple(getattr(tensor, "shape", ())), read)


def _equalities(fake: torch.Tensor) -> dict[Any, Any]:
    """Finds what the guards make equal to a plain size, as min(512, length) is to the length."""
    guards = getattr(fake.fake_mode.shape_env, "guards", ())
    pairs = (fake.fake_mode.shape_env.replace(g.expr) for g in guards)
    return {
        a: b
        for pair in pairs
        if pair.is_Equality
        for a, b in (pair.args, pair.args[::-1])
        if b.is_Atom and not a.is_Atom
    }


def _calculated(
    expressions: Sequence[Any],
    places: Mapping[Any, tuple[int, int]],
    shapes: Sequence[Sequence[sizes.Size]],
) -> list[Any]:
    def size(expression: Any) -> Any:
        if expression in places:
            i, axis = places[expression]
            return shapes[i][axis]
        if isinstance(expression, int | float):
            return expression
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if not expression.args:
            raise LookupError  # It follows the values of a tensor.
        kind, operands = type(expression).__name__, [size(each) for each in expression.args]
        whole = kind in _EXACT and not any(isinstance(each, float) for each in operands)
        result = _EXACT[kind](*operands) if whole else None
        signed = not expression.is_nonnegative
        return sizes.derived(kind, *operands, signed=signed) if result is None else result

    return list(map(size, expressions))


_EXACT: dict[str, Callable[..., Any]] = {
    "Add": sizes.total,
    "Mul": sizes.product,
    "FloorDiv": sizes.quotient,
}

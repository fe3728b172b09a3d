"""Appends pooling and the other modules to a transformer's ONNX graph.

Each kind of pooling gives the padding a weight of 0, in a form that the padding proof follows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from asyncnnfw._errors import ModelError
from asyncnnfw._models import encoding
from asyncnnfw._models.encoding import FLOAT, INT64, Part
from asyncnnfw._models.protobuf import Message
from asyncnnfw._models.readers import onnx
from asyncnnfw._models.readers.onnx import MODEL_GRAPH, AttributeType, GraphField
from asyncnnfw._models.rewrites.adapting.onnx import needed
from asyncnnfw._models.source import ModelSource, mapped, private_copy
from asyncnnfw._text.files import Config, ModelFiles, Module

MASK = "attention_mask"
POOLING_MASK = "pooling_mask"
"""An input that we add where the prompt is not pooled. It is 1 for each token after the prompt."""

_INPUTS = "input_ids", MASK, "token_type_ids", "position_ids"
_OLD_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_BOOL = 9


class Head:
    """The steps between a transformer's output and the result."""

    def __init__(self, source: ModelSource, files: ModelFiles) -> None:
        self._source, self._label = source, files.label
        if source.file_kind != "onnx" or source.parts:
            raise ModelError(f"{files.label} needs an ONNX file or safetensors, got {source.label}")
        model = Message(mapped(source.blob))
        self._graph = onnx.read(model.data).main
        self._version = max(
            (each.number(2) for each in model.children(8) if each.text(1) in ("", "ai.onnx")),
            default=0,
        )
        self._parts: list[Part] = []
        self._check_model()
        self._pools_prompt = True
        self.normalizes = False
        modules = [each for each in files.modules if each.kind != "Dropout"]
        if files.reranks and not modules:
            self._root = x = self._output(("logits", "scores"), 2, "score", "open_embedder")
            self.size = self._width(x, len(files.config.get("id2label", [0])))
        elif modules and modules[0].kind == "Pooling":
            names = "last_hidden_state", "token_embeddings"
            self._root = self._output(names, 3, "vector for each token", "open_reranker")
            self.size = self._width(self._root, files.config.get("hidden_size"))
            x = self._pool(self._root, modules.pop(0).config)
        else:
            raise ModelError(f"{files.label} needs a Pooling module right after its Transformer")
        for module in modules:
            x = self._apply(module, x)
        if files.reranks:
            if self.size != 1:
                raise ModelError(
                    f"{files.label} gives {self.size} scores for a pair, and a reranker gives one; "
                    "use open_session for a classifier"
                )
            x = self._activate(files.activation(), self._cast(x))
        elif 0 < (size := files.settings.get("truncate_dim") or 0) < self.size:
            x = self._add("Slice", x, *(self._integers([n]) for n in (0, size, 1)))
            self.size, self.normalizes = size, False
        self._result = x
        self._name = "asyncnnfw/score" if files.reranks else "asyncnnfw/vector"

    def appended(self) -> ModelSource:
        """Returns a copy of the model whose only output is the result."""
        nodes, used = needed(self._graph, [self._root])
        shape = self._graph.declared(MASK) or (None, None)

        def new_graph(_: int, old: Message) -> list[Part]:
            used.update(each.text(1) for each in old.children(GraphField.INPUT))
            parts: list[Part] = [
                whole
                for number, field, whole, place in encoding.graph_fields(old)
                if number != GraphField.OUTPUT
                and (place is None or place in nodes)
                and (number != GraphField.INITIALIZER or field.text(8) in used)
            ]
            if not self._pools_prompt:
                parts += encoding.value_info(GraphField.INPUT, POOLING_MASK, INT64, shape)
            parts += [*self._parts, *encoding.node("Identity", [self._result], self._name)]
            result = shape[0], self.size
            return parts + encoding.value_info(GraphField.OUTPUT, self._name, FLOAT, result)

        parts = encoding.changed(Message(mapped(self._source.blob)), MODEL_GRAPH, new_graph)
        return replace(self._source, blob=private_copy(parts, "onnx"), label=self._label)

    def _check_model(self) -> None:
        inputs = self._graph.inputs
        if not set(_INPUTS[:2]) <= set(inputs) <= set(_INPUTS):
            raise ModelError(
                f"{self._label} has the inputs {list(inputs)}; a text model needs input_ids and "
                f"{MASK}, and may have token_type_ids and position_ids"
            )
        if self._version < 11:
            raise ModelError(
                f"{self._label} has ONNX's opset {self._version}; export it with 11 or later"
            )

    def _output(self, names: Sequence[str], rank: int, what: str, other: str) -> str:
        outputs = self._graph.outputs
        named = [name for name in names if name in outputs]
        # A sole output may have any name. But a language model's logits are not hidden states.
        for name in named or (outputs if len(outputs) == 1 and "logits" not in outputs else ()):
            if len(self._graph.declared(name) or ()) in (0, rank):
                return name
        raise ModelError(
            f"{self._label} gives no {what}: it needs an output {names[0]!r} of {rank} axes, and "
            f"has {list(outputs)}; it may be a model for {other}"
        )

    def _width(self, output: str, stated: object) -> int:
        for size in (*(self._graph.declared(output) or ())[-1:], stated):
            if isinstance(size, int):
                return size
        raise ModelError(f"neither the graph nor the config.json of {self._label} sizes {output!r}")

    def _pool(self, hidden: str, config: Config) -> str:
        modes = config.get("pooling_mode") or [m for k, m in _OLD_MODES.items() if config.get(k)]
        modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        self._pools_prompt = config.get("include_prompt", True)
        mask = self._cast(MASK if self._pools_prompt else POOLING_MASK)
        hidden = self._cast(hidden)
        self.size *= len(modes)
        return self._add("Concat", *(self._pooled(mode, hidden, mask) for mode in modes), axis=1)

    def _pooled(self, mode: str, hidden: str, mask: str) -> str:
        add, axis = self._add, self._integers(1)
        match mode:
            case "max":
                kept = self._along("Unsqueeze", add("Cast", mask, to=_BOOL), 2)
                masked = add("Where", kept, hidden, self._floats(np.finfo(np.float32).min))
                return self._along("Squeeze", self._along("ReduceMax", masked, 1), 1)
            case "mean" | "mean_sqrt_len_tokens":
                weights = mask
            case "weightedmean":
                weights = add("Mul", mask, add("CumSum", self._cast(MASK), axis))
            case "cls" | "lasttoken":
                counts = add("CumSum", mask, axis, reverse=int(mode == "lasttoken"))
                weights = add("Mul", mask, self._cast(add("Less", counts, self._floats(1.5))))
            case _:
                known = ", ".join(_OLD_MODES.values())
                raise ModelError(f"{self._label} has the pooling mode {mode!r}, not one of {known}")
        total = add("MatMul", self._along("Unsqueeze", weights, 1), hidden)
        count = add("Max", self._along("ReduceSum", weights, 1), self._floats(1e-9))
        divisor = add("Sqrt", count) if mode == "mean_sqrt_len_tokens" else count
        return add("Div", self._along("Squeeze", total, 1), divisor)

    def _apply(self, module: Module, x: str) -> str:
        add, config = self._add, module.config
        reads = config.get("module_input_name", "sentence_embedding")
        writes = config.get("module_output_name") or reads
        if module.kind == "Pooling" or not {reads, writes} <= {"sentence_embedding", "scores"}:
            raise ModelError(
                f"{self._label} has a {module.kind} module that does not work on the pooled "
                "vector, which is not supported"
            )
        self.normalizes = module.kind == "Normalize"
        if self.normalizes:
            return add("Div", x, add("Max", self._along("ReduceL2", x, 1), self._floats(1e-12)))
        if module.kind == "LayerNorm":
            x = add("Sub", x, self._along("ReduceMean", x, 1))
            variance = self._along("ReduceMean", add("Mul", x, x), 1)
            x = add("Div", x, add("Sqrt", add("Add", variance, self._floats(1e-5))))
            x = add("Mul", x, self._weight(module, "norm.weight", self.size))
            return add("Add", x, self._weight(module, "norm.bias", self.size))
        before, self.size = self.size, config["out_features"]
        y = add("MatMul", x, self._weight(module, "linear.weight", self.size, before))
        if config.get("bias", True):
            y = add("Add", y, self._weight(module, "linear.bias", self.size))
        y = self._activate(config.get("activation_function", "torch.nn.Tanh"), y)
        if not config.get("use_residual"):
            return y
        if before != self.size:
            x = add("MatMul", x, self._weight(module, "residual.weight", self.size, before))
        return add("Add", y, x)

    def _activate(self, name: str, x: str) -> str:
        add = self._add
        match name.rpartition(".")[2] if name.startswith("torch.") else None:
            case "Identity" | "ReLU" | "Sigmoid" | "Tanh" as kind:
                return add(kind.capitalize(), x)
            case "SiLU":
                return add("Mul", x, add("Sigmoid", x))
            case "GELU":
                erf = add("Erf", add("Mul", x, self._floats(0.5**0.5)))
                return add(
                    "Mul", add("Mul", x, self._floats(0.5)), add("Add", erf, self._floats(1))
                )
        raise ModelError(
            f"{self._label} has the activation {name!r}; only PyTorch's Identity, ReLU, Sigmoid, "
            "Tanh, SiLU and GELU are supported"
        )

    def _weight(self, module: Module, name: str, *shape: int) -> str:
        values = module.weights.get(name)
        if values is None or values.shape != shape:
            raise ModelError(
                f"the {module.kind} module of {self._label} needs {name} of shape {shape}, "
                f"got {values if values is None else values.shape}"
            )
        return self._floats(values.T)

    def _add(self, kind: str, *inputs: str, **attribute: int) -> str:
        encoded = [p for item in attribute.items() for p in encoding.integer_attribute(*item)]
        return self._node(kind, inputs, encoded)

    def _along(self, kind: str, x: str, axis: int) -> str:
        """Adds an operator whose axes were an attribute in older operator sets."""
        if self._version >= (13 if kind in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
            return self._add(kind, x, self._integers([axis]))
        axes = [*encoding.text(1, "axes"), *encoding.number(8, axis)]
        return self._node(kind, [x], axes + encoding.number(20, AttributeType.INTS))

    def _cast(self, x: str) -> str:
        return self._add("Cast", x, to=FLOAT)

    def _integers(self, values: int | Sequence[int]) -> str:
        self._parts += encoding.constant(name := self._new_name(), values)
        return name

    def _floats(self, values: ArrayLike) -> str:
        self._parts += encoding.constant(name := self._new_name(), values, FLOAT)
        return name

    def _node(self, kind: str, inputs: Sequence[str], attribute: Sequence[Part]) -> str:
        self._parts += encoding.node(kind, inputs, name := self._new_name(), attribute)
        return name

    def _new_name(self) -> str:
        return f"asyncnnfw/head/{len(self._parts)}"

"""A language model that follows a script, and templates of the kinds that real models have."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from asyncnnfw._text.tokenizer import Tokenizer
from support.decoders import byte_tokenizer
from support.onnx_models import node

REPLY = "<|reply|>"
CHANNELS = ["<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
_TURNS = "{% for m in messages %}<|start|>{{ m.role }}:{{ m.content }}CALLS<|end|>{% endfor %}"
_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
_EACH_CALL = "{% for call in m.tool_calls %}BODY{% endfor %}"
_LLAMA_CALL = (
    '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
)
PLAIN = _TURNS.replace("CALLS", "") + REPLY
TAGGED = (
    _TOOLS
    + _TURNS.replace("CALLS", _EACH_CALL).replace(
        "BODY", "<tool_call>{{ call.function | tojson }}</tool_call>"
    )
    + REPLY
    + "{% if enable_thinking is false %}<think></think>"
    + "{% elif enable_thinking %}<think>\n{% endif %}"
)
LLAMA = _TOOLS + _TURNS.replace("CALLS", _EACH_CALL).replace("BODY", _LLAMA_CALL) + REPLY


def function(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    described = {"name": name, "parameters": parameters}
    return {"type": "function", "function": described}


def write_script(folder, says="", template=PLAIN, special=(), end="<|end|>"):
    """After the last `REPLY` in its prompt, the model favours `says`, and then its end token.

    All other tokens are equally likely, as all are if it has nothing to say. Each byte is a token.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    file = json.loads(byte_tokenizer())
    for word in REPLY, *special:
        last = file["added_tokens"][-1]
        file["added_tokens"].append(last | {"id": last["id"] + 1, "content": word})
    (folder / "tokenizer.json").write_text(json.dumps(file))
    start, *script = Tokenizer(json.dumps(file), "it").encode(REPLY + says + end, False)
    size = 256 + len(file["added_tokens"])
    weights = {
        "table": np.eye(size, dtype=np.float32)[script] * np.float32(50 * bool(says)),
        "start": np.float32(start),
        "last": np.int64(len(script) - 1),
        "axes": np.array([1, 3]),
        "minus": np.array([-1]),
        "before": np.array([-(2**62)]),
        "two": np.array([2]),
        "flat": np.array([0, 1]),
    }
    nodes = [
        node("Cast", "input_ids", "floats", to=TensorProto.FLOAT),
        node("Unsqueeze", "floats axes", "new"),
        node("Concat", "past_key_values.0.key new", "present.0.key", axis=2),
        node("Concat", "past_key_values.0.value new", "present.0.value", axis=2),
        node("Slice", "present.0.key minus before two minus", "backwards"),
        node("Equal", "backwards start", "is_start"),
        node("Cast", "is_start", "found", to=TensorProto.FLOAT),
        node("ArgMax", "found", "since", axis=2),
        node("Reshape", "since flat", "row"),
        node("Min", "row last", "place"),
        node("Gather", "table place", "logits"),
    ]

    def value(name, shape, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, shape)

    inputs = [
        value("input_ids", ["rows", "new"], TensorProto.INT64),
        value("attention_mask", ["rows", "total"], TensorProto.INT64),
        *(value(f"past_key_values.0.{kind}", ["rows", 1, "past", 1]) for kind in ("key", "value")),
    ]
    outputs = [
        value("logits", ["rows", 1, size]),
        *(value(f"present.0.{kind}", ["rows", 1, "total", 1]) for kind in ("key", "value")),
    ]
    constants = [numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()]
    graph = helper.make_graph(nodes, "script", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 4096}))
    settings = {"eos_token": end, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder

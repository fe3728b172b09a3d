"""Tiny language models with random weights, in the two families of export.

Their tokenizer has one token for each byte, and the four below. Left to themselves they write
lower-case letters and spaces, and never end.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

END, START = 256, 257
FAILS = 258  # The engine raises for a step that is given this token.
POISON = 259  # Its row becomes NaN.
VOCABULARY = 260
LAYERS, HEADS, SIZE = 2, 2, 16
WIDTH = HEADS * SIZE
TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role not in ('system', 'user', 'assistant') %}"
    "{{ raise_exception('unknown role') }}"
    "{% endif %}"
    "<|start|>{{ m.role }}:{{ m.content }}{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)


def tokenizer_json(model, added, ordinary=(), normalized=False, **parts):
    """The file's text. The `added` tokens, by id, are special unless they are `ordinary`."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": normalized}
    tokens = [
        {"id": i, "content": word, "special": word not in ordinary} | flags
        for i, word in added.items()
    ]
    return json.dumps({"version": "1.0", "model": model, "added_tokens": tokens} | parts)


def byte_tokenizer():
    """Each byte's id is its value."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = (chr(256 + i) for i in range(256))
    vocabulary = {chr(b) if b in plain else next(others): b for b in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    special = dict(enumerate(["<|end|>", "<|start|>", "<|fails|>", "<|poison|>"], 256))
    return tokenizer_json(model, special, pre_tokenizer=level, decoder=level)


def write_decoder(folder, family="gqa", *, context=256, says=None, quirk=None, int4=False, seed=0):
    """Writes a folder as the builder ("gqa") or optimum ("plain") would, and returns its path.

    `says` is text or ids that the model writes after a prompt of one token, before END. After a
    longer prompt it starts that much further in. No table grows with `context`, so it may be huge.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    script = list(says.encode()) if isinstance(says, str) else says
    onnx.save(_Builder(family, script, quirk, int4, seed).model(), folder / "model.onnx")
    (folder / "tokenizer.json").write_text(byte_tokenizer())
    tokenizer_config = {"eos_token": "<|end|>"}
    if family == "gqa":
        decoder = {"filename": "model.onnx", "head_size": SIZE, "num_key_value_heads": HEADS}
        config = {"model": {"context_length": context, "eos_token_id": [END], "decoder": decoder}}
        (folder / "genai_config.json").write_text(json.dumps(config))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    else:
        config = {"max_position_embeddings": context, "eos_token_id": END}
        (folder / "config.json").write_text(json.dumps(config))
        tokenizer_config["chat_template"] = TEMPLATE
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    return folder


class Reference:
    """The model on the stock binding, given the whole text each time and never a cache."""

    def __init__(self, folder):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(Path(folder) / "model.onnx", options)

    def logits(self, ids):
        given = {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(len(ids))[None],
            "use_cache_branch": np.array([False]),
            "num_logits_to_keep": np.array(1),
        }
        feed = {}
        for each in self.session.get_inputs():
            dtype = np.float16 if "float16" in each.type else np.float32
            feed[each.name] = given.get(each.name, np.zeros((1, HEADS, 0, SIZE), dtype))
        return self.session.run(["logits"], feed)[0][0, -1]

    def greedy(self, prompt, count):
        ids = list(prompt.encode() if isinstance(prompt, str) else prompt)
        for _ in range(count):
            ids.append(int(self.logits(ids).argmax()))
        return ids[-count:]


class _Builder:
    """The quirks, all of the plain family but the last two:

    "no_positions"  it counts positions from the width of its past, so that no padding is right
    "no_mask"       it takes no mask
    "one_token"     with a past, it attends as if it had been given one token
    "stale_cache"   its presents are not the keys that it used
    "hub_inputs"    it also takes use_cache_branch and num_logits_to_keep
    "one_row"       its batch axis is fixed at 1
    "dynamic"       it quantizes its activations with one scale for all rows and tokens
    "mixes"         a row depends on the others
    "half"          its cache and logits are float16
    """

    def __init__(self, family, script, quirk, int4, seed):
        self.family, self.script, self.quirk, self.int4 = family, script, quirk, int4
        self.random = np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs, self.outputs = [], [], [], []
        self.rows = 1 if quirk == "one_row" else "batch"
        self.stored = TensorProto.FLOAT16 if quirk == "half" else TensorProto.FLOAT

    def op(self, kind, *inputs, outputs=None, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        outputs = outputs or [f"t{len(self.nodes)}"]
        self.nodes.append(helper.make_node(kind, names, outputs, **attributes))
        return outputs[0]

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def takes(self, name, shape, kind=TensorProto.INT64):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def gives(self, name, shape):
        self.outputs.append(helper.make_tensor_value_info(name, self.stored, shape))
        return name

    def dense(self, x, width=WIDTH):
        weights = self.random.normal(0, 1.5 / WIDTH**0.5, (WIDTH, width))
        if self.quirk == "dynamic":
            x = self.op(
                "DynamicQuantizeLinear", x, outputs=[f"{x}.{k}{len(self.nodes)}" for k in "qsz"]
            )
            x = self.op("DequantizeLinear", *self.nodes[-1].output)
        if not self.int4:
            return self.op("MatMul", x, weights)
        scales = np.abs(weights).max(0) / 7
        steps = (np.rint(weights / scales).T + 8).astype(np.uint8)[:, None]
        packed = steps[..., ::2] | steps[..., 1::2] << 4
        sizes = {"K": WIDTH, "N": width, "bits": 4, "block_size": WIDTH, "accuracy_level": 4}
        return self.op("MatMulNBits", x, packed, scales, domain="com.microsoft", **sizes)

    def size(self, tensor, axis):
        return self.op("Gather", self.op("Shape", tensor), axis)

    def model(self):
        op = self.op
        ids = self.takes("input_ids", [self.rows, "new"])
        mask = self.quirk != "no_mask" and self.takes("attention_mask", [self.rows, "total"])
        self.gives("logits", [self.rows, "new", VOCABULARY])
        positions = self.positions(ids, mask)
        table = self.random.normal(size=(VOCABULARY, WIDTH))
        table[POISON] = np.nan
        rows = np.where(np.arange(VOCABULARY) == FAILS, 10**6, np.arange(VOCABULARY))
        x = op("Gather", table, op("Gather", rows, ids))
        angles = op("Unsqueeze", op("Cast", positions, to=TensorProto.FLOAT), [2])
        x = op("Add", x, op("Sin", op("Mul", angles, self.random.uniform(0.1, 2, WIDTH))))
        if self.quirk == "mixes":
            x = op("Add", x, op("Mul", op("ReduceMax", x, axes=[0]), 0.5))
        for layer in range(LAYERS):
            attend = self.grouped_attention if self.family == "gqa" else self.plain_attention
            x = op("Add", x, self.dense(attend(layer, x, mask)))
            x = op("LayerNormalization", x, np.ones(WIDTH))
        if self.quirk == "hub_inputs":
            self.takes("use_cache_branch", [1], TensorProto.BOOL)
            keep = op("Unsqueeze", self.takes("num_logits_to_keep", []), [0])
            x = op("Slice", x, op("Neg", keep), [2**62], [1])
        bias = np.full(VOCABULARY, -30.0)
        bias[list(b" abcdefghijklmnopqrstuvwxyz")] = 0
        logits = op("Add", self.dense(x, VOCABULARY), bias)
        if self.script is not None:
            bonus = np.eye(VOCABULARY)[[*self.script, END]] * 100
            logits = op("Add", logits, op("Gather", bonus, op("Min", positions, len(self.script))))
        op("Cast", logits, to=self.stored, outputs=["logits"])
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.weights)
        imports = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=imports, ir_version=9)

    def positions(self, ids, mask):
        op, new = self.op, self.size(ids, 1)
        if self.family == "gqa":
            past = op("Sub", op("ReduceSum", mask, [1]), new)
        elif self.quirk == "no_positions":
            past = op("Add", op("Mul", ids, 0), self.size("past_key_values.0.key", 2))
        else:
            return self.takes("position_ids", [self.rows, "new"])
        return op("Add", past, op("Range", 0, new, 1))

    def cache(self, layer, size):
        pairs = [
            (
                self.takes(
                    f"past_key_values.{layer}.{k}", [self.rows, HEADS, "past", size], self.stored
                ),
                self.gives(f"present.{layer}.{k}", [self.rows, HEADS, "total", size]),
            )
            for k in ("key", "value")
        ]
        return zip(*pairs, strict=True)

    def grouped_attention(self, layer, x, mask):
        op = self.op
        pasts, presents = self.cache(layer, "size")
        lengths = op("Sub", op("ReduceSum", mask, [1], keepdims=0), 1)
        attended = op(
            "GroupQueryAttention",
            *(op("Cast", self.dense(x), to=self.stored) for _ in "qkv"),
            *pasts,
            op("Cast", lengths, to=TensorProto.INT32),
            op("Cast", self.size(mask, 1), to=TensorProto.INT32),
            outputs=[f"attended{layer}", *presents],
            domain="com.microsoft",
            num_heads=HEADS,
            kv_num_heads=HEADS,
        )
        return op("Cast", attended, to=TensorProto.FLOAT)

    def plain_attention(self, layer, x, mask):
        op = self.op
        pasts, presents = self.cache(layer, SIZE)
        query, *new = (
            op("Transpose", op("Reshape", self.dense(x), [0, 0, HEADS, SIZE]), perm=[0, 2, 1, 3])
            for _ in "qkv"
        )
        both = []
        for past, added, present in zip(pasts, new, presents, strict=True):
            joined = op("Concat", past, op("Cast", added, to=self.stored), axis=2)
            op("Neg" if self.quirk == "stale_cache" else "Identity", joined, outputs=[present])
            both.append(op("Cast", joined, to=TensorProto.FLOAT))
        keys, values = both
        held, total = self.size(pasts[0], 2), self.size(keys, 2)
        reach = op("Unsqueeze", op("Range", held, total, 1), [1])
        if self.quirk == "one_token":
            reach = op("Add", reach, op("Mul", held, total))
        seen = op("LessOrEqual", op("Range", 0, total, 1), reach)
        if mask:
            seen = op("And", seen, op("Unsqueeze", op("Cast", mask, to=TensorProto.BOOL), [1, 2]))
        scores = op("Mul", op("MatMul", query, op("Transpose", keys, perm=[0, 1, 3, 2])), 0.25)
        weights = op("Softmax", op("Add", scores, op("Where", seen, 0.0, -1e30)))
        heads = op("Transpose", op("MatMul", weights, values), perm=[0, 2, 1, 3])
        return op("Reshape", heads, [0, 0, WIDTH])

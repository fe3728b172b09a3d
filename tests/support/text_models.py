"""Tiny embedders and rerankers in Hugging Face's layout, and their results worked out in NumPy."""

import json
import string
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SIZE, MAX_LENGTH = 8, 32
PAD, UNK, CLS, SEP = range(4)
WORDS = "the a cat dog sat on mat query passage : . , what is red blue".split()  # noqa: SIM905
_CHARACTERS = string.ascii_lowercase + string.digits
_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, *_CHARACTERS]
VOCABULARY = {
    piece: i for i, piece in enumerate(dict.fromkeys(_PIECES + [f"##{c}" for c in _CHARACTERS]))
}

_random = np.random.default_rng(0)
_WEIGHTS = {
    name: _random.normal(size=shape).astype(np.float32)
    for name, shape in {
        "words": (len(VOCABULARY), SIZE),
        "types": (2, SIZE),
        "places": (512, SIZE),
        "mix": (SIZE, SIZE),
        "classifier": (SIZE, 1),
    }.items()
}


def ids_of(text):
    """The tokens of lower-case words that are in WORDS, with no special tokens."""
    return [VOCABULARY[word] for word in text.split()]


def hidden_states(ids, types=0):
    x = _WEIGHTS["words"][ids] + _WEIGHTS["types"][types] + _WEIGHTS["places"][: len(ids)]
    x = np.tanh(x)
    weights = np.exp(x @ x.T)
    return np.tanh((x + weights / weights.sum(1, keepdims=True) @ x) @ _WEIGHTS["mix"])


def vector_of(text):
    """What the default `embedder_folder` gives for such words."""
    mean = hidden_states([CLS, *ids_of(text), SEP]).mean(0)
    return mean / np.linalg.norm(mean)


def logit_of(query, passage):
    """What `reranker_folder` gives before its sigmoid."""
    first, second = [CLS, *ids_of(query), SEP], [*ids_of(passage), SEP]
    hidden = hidden_states(first + second, [0] * len(first) + [1] * len(second))
    return (hidden[0] @ _WEIGHTS["classifier"]).item()


def write_json(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(contents))


def write_safetensors(path, arrays):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in arrays.items():
        kind = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}[array.dtype.name]
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _tokenizer(lowercase):
    def special(name, kind):
        return {"SpecialToken": {"id": name, "type_id": kind}}

    single = [special("[CLS]", 0), {"Sequence": {"id": "A", "type_id": 0}}, special("[SEP]", 0)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 5,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "padding": None,
        "added_tokens": [
            {"id": i, "content": name, "special": True, **flags}
            for i, name in enumerate(_PIECES[:4])
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}, special("[SEP]", 1)],
            "special_tokens": {
                name: {"id": name, "ids": [VOCABULARY[name]], "tokens": [name]}
                for name in ("[CLS]", "[SEP]")
            },
        },
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": VOCABULARY,
        },
    }


def _model(reranks, opset):
    """One layer of masked attention."""
    numbers = {"zero": 0, "one": 1, "row": [0, 1, -1]}
    constants = _WEIGHTS | {name: np.array(value, np.int64) for name, value in numbers.items()}
    constants["lowest"] = np.array(np.finfo(np.float32).min)
    steps = [
        ("Shape", "input_ids", "shape", {}),
        ("Gather", "shape one", "length", {}),
        ("Range", "zero length one", "positions", {}),
        ("Gather", "places positions", "placed", {}),
        ("Gather", "words input_ids", "worded", {}),
        ("Gather", "types token_type_ids", "typed", {}),
        ("Add", "worded typed", "tokens", {}),
        ("Add", "tokens placed", "summed", {}),
        ("Tanh", "summed", "x", {}),
        ("Transpose", "x", "keys", {"perm": [0, 2, 1]}),
        ("MatMul", "x keys", "products", {}),
        ("Reshape", "attention_mask row", "mask", {}),
        ("Cast", "mask", "seen", {"to": TensorProto.BOOL}),
        ("Where", "seen products lowest", "masked", {}),
        ("Softmax", "masked", "weights", {"axis": 2}),
        ("MatMul", "weights x", "attended", {}),
        ("Add", "x attended", "joined", {}),
        ("MatMul", "joined mix", "mixed", {}),
        ("Tanh", "mixed", "last_hidden_state", {}),
    ]
    output = "last_hidden_state", ["batch", "sequence", SIZE]
    if reranks:
        steps.append(("Gather", "last_hidden_state zero", "first", {"axis": 1}))
        steps.append(("MatMul", "first classifier", "logits", {}))
        output = "logits", ["batch", 1]
    used = {name for step in steps for name in step[1].split()}
    graph = helper.make_graph(
        [helper.make_node(kind, reads.split(), [to], **more) for kind, reads, to, more in steps],
        "tiny",
        [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "sequence"])
            for name in ("input_ids", "attention_mask", "token_type_ids")
        ],
        [helper.make_tensor_value_info(output[0], TensorProto.FLOAT, output[1])],
        [numpy_helper.from_array(v, name) for name, v in constants.items() if name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def transformer_folder(path, reranks=False, *, opset=18, lowercase=True, **config):
    """A plain transformers folder, with no modules.json."""
    path = Path(path)
    config = {"hidden_size": SIZE, "max_position_embeddings": 512} | config
    write_json(path / "config.json", config)
    write_json(path / "tokenizer.json", _tokenizer(lowercase))
    write_json(path / "tokenizer_config.json", {"model_max_length": MAX_LENGTH})
    (path / "onnx").mkdir(exist_ok=True)
    onnx.save(_model(reranks, opset), path / "onnx" / "model.onnx")
    return path


def write_modules(path, modules, transformer=""):
    """Each module is its kind, and then maybe its config and its weights."""
    listed = [{"path": transformer, "type": "sentence_transformers.models.Transformer"}]
    for i, (kind, *contents) in enumerate(modules, 1):
        listed.append({"path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        for config in contents[:1]:
            write_json(path / f"{i}_{kind}" / "config.json", config)
        for weights in contents[1:]:
            write_safetensors(path / f"{i}_{kind}" / "model.safetensors", weights)
    write_json(path / "modules.json", listed)


def embedder_folder(path, modules=None, *, opset=18, **settings):
    """By default it takes the mean and normalizes, and has the prompt "query"."""
    path = transformer_folder(path, opset=opset)
    usual = [("Pooling", {"pooling_mode_mean_tokens": True}), ("Normalize",)]
    write_modules(path, usual if modules is None else modules)
    settings = {"prompts": {"query": "query : "}} | settings
    write_json(path / "config_sentence_transformers.json", settings)
    return path


def reranker_folder(path, **config):
    return transformer_folder(path, reranks=True, **config)

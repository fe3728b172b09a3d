"""The file of `serve --config`."""

import dataclasses
import inspect
import json
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import onnx_models

from asyncnnfw import BatchPolicy, TensorInfo, open_generator, open_session
from asyncnnfw._cli import config, main
from asyncnnfw._text.encoder import SessionOptions
from asyncnnfw.serve._specs import EmbedderSpec, GeneratorSpec, RerankerSpec, SessionSpec

WHOLE = """
[models."sum.v2"]
path = "models/add.onnx"
device = ["cpu"]
threads = 2
batching = { max_size = 32, max_delay = 1, axis = { a = 0, b = "none" }, verify = "proof" }
examples = ["one.npz"]
state = { y = "a" }
input_shapes = { a = [-1, "1..4"], b = ["n", 4] }
engine_options = { custom_op_libraries = ["ops.so"], optimization = "none" }

[models.program]
path = "/elsewhere/net.pt2"
engine = "torch"

[generators.chat]
path = "smollm2"
max_streams = 4
threads = 2

[functions.search]
call = "service:search"
inputs = [{ name = "text", datatype = "BYTES", shape = [-1] }]
outputs = [{ name = "vector", datatype = "FP32", shape = [-1, 384] }]
"""
MODEL = '[models.m]\npath = "add.onnx"\n'
GENERATOR = '[generators.g]\npath = "."\n'
EMBEDDER = '[embedders.e]\npath = "add.onnx"\n'
TENSOR = '[{ name = "x", datatype = "FP32", shape = [1] }]'
FUNCTION = f'[functions.f]\ncall = "CALL"\ninputs = {TENSOR}\noutputs = {TENSOR}\n'


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_tables_become_options_with_paths_from_the_file(tmp_path, encoding, newline):
    (file := tmp_path / "server.toml").write_text(WHOLE, encoding, newline=newline)
    np.savez(tmp_path / "one.npz", a=[1], b=[2])
    specs = config.read_specs(["other.onnx"], file, {"threads": 1, "workers": 3})

    assert list(specs) == ["other", "sum.v2", "program", "chat", "search"]
    assert specs["other"].options == {"threads": 1, "workers": 3}
    assert specs["sum.v2"].path == tmp_path / "models" / "add.onnx"
    assert specs["sum.v2"].options == {
        "workers": 3,
        "device": ["cpu"],
        "threads": 2,
        "batching": BatchPolicy(32, 1.0, {"a": 0, "b": None}, verify="proof"),
        "examples": [{"a": [1], "b": [2]}],
        "state": {"y": "a"},
        "input_shapes": {"a": [None, range(1, 5)], "b": [None, 4]},
        "engine_options": {"custom_op_libraries": [tmp_path / "ops.so"], "optimization": "none"},
    }
    chat = specs["chat"]
    assert (chat.path, chat.options) == (tmp_path / "smollm2", {"max_streams": 4, "threads": 2})
    program = specs["program"]
    assert program.path == Path("/elsewhere/net.pt2")
    assert specs["search"].outputs == (TensorInfo(name="vector", shape=[None, 384], dtype="f4"),)

    assert config.read_specs([], file, {})["sum.v2"] == specs["sum.v2"]
    np.savez(tmp_path / "one.npz", a=[1], b=[3])
    assert config.read_specs([], file, {})["sum.v2"] != specs["sum.v2"]


def test_a_folder_on_the_command_line_is_a_generator_if_it_has_a_tokenizer(tmp_path):
    for name in "chat-1.5B/tokenizer.json", "package/tokenizer.json", "package/metadata/MANIFEST":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    flags = {"device": ["gpu"], "workers": 3, "overflow": "reject"}
    specs = config.read_specs([f"{tmp_path}/chat-1.5B", f"{tmp_path}/package"], None, flags)
    assert specs["chat-1.5B"].options == {"device": "gpu", "overflow": "reject"}
    assert specs["package"].options == flags


@pytest.mark.parametrize(
    ("architecture", "beside", "kind"),
    [
        ("LlamaForCausalLM", "README.md", GeneratorSpec),
        ("GPT2LMHeadModel", "README.md", GeneratorSpec),
        ("BloomModel", "generation_config.json", GeneratorSpec),
        ("BertModel", "README.md", SessionSpec),
        ("BertForSequenceClassification", "README.md", SessionSpec),
        ("Qwen3ForCausalLM", "modules.json", SessionSpec),
    ],
)
def test_a_hugging_face_folder_is_a_generator_unless_it_shows_an_encoder(
    tmp_path, architecture, beside, kind
):
    (folder := tmp_path / "small-v1.5").mkdir()
    for name in "tokenizer.json", beside:
        (folder / name).touch()
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    assert type(config.read_specs([str(folder)], None, {})["small-v1.5"]) is kind


def test_hub_names_stay_as_written_and_text_models_take_the_flags_that_apply(tmp_path):
    (file := tmp_path / "server.toml").write_text(
        '[models.m]\npath = "hf://us/m"\n[rerankers.r]\npath = "local"\n'
        '[embedders.e]\npath = "hf://us/e@v2"\nprecision = "int8"\nbatching.max_size = 4'
    )
    arguments = ["hf://us/one-1.5@a=b/onnx/model.onnx", "named=hf://us/two"]
    specs = config.read_specs(arguments, file, {"threads": 2, "outputs": ["y"]})
    assert {name: (type(spec), spec.path) for name, spec in specs.items()} == {
        "one-1.5": (SessionSpec, arguments[0]),
        "named": (SessionSpec, "hf://us/two"),
        "m": (SessionSpec, "hf://us/m"),
        "e": (EmbedderSpec, "hf://us/e@v2"),
        "r": (RerankerSpec, tmp_path / "local"),
    }
    assert specs["e"].options == {"threads": 2, "precision": "int8", "batching": BatchPolicy(4)}


def test_every_option_has_a_key():
    keys = {*config.EncoderTable.__struct_fields__}
    assert keys == {"path", "precision", *SessionOptions.__annotations__}
    for table, opener in (config.ModelTable, open_session), (config.GeneratorTable, open_generator):
        assert {*table.__struct_fields__[1:]} == {*[*inspect.signature(opener).parameters][1:]}
    policy = {field.name for field in dataclasses.fields(BatchPolicy)}
    assert {*config.BatchingTable.__struct_fields__} == policy | {"examples"}


@pytest.mark.parametrize(
    ("own", "flags", "expected"),
    [
        ("", {}, [2]),
        ("", {"examples": [{"a": 0}]}, [0, 2]),
        ('examples = ["1.npz"]', {"examples": [{"a": 0}]}, [1, 2]),
    ],
)
def test_the_examples_of_batching_follow_the_others(tmp_path, own, flags, expected):
    (file := tmp_path / "server.toml").write_text(f'{MODEL}batching.examples = ["2.npz"]\n{own}')
    for number in 1, 2:
        np.savez(tmp_path / f"{number}.npz", a=number)
    spec = config.read_specs([], file, flags)["m"]
    assert [example["a"] for example in spec.options["examples"]] == expected
    assert spec.options["batching"] == BatchPolicy()
    np.savez(tmp_path / "2.npz", a=3)
    assert config.read_specs([], file, flags)["m"] != spec


def test_a_table_stays_as_written_so_that_reloads_can_compare_it(tmp_path):
    (file := tmp_path / "server.toml").write_text(WHOLE)
    np.savez(tmp_path / "one.npz", a=[1], b=[2])
    written = tomllib.loads(WHOLE)["models"]["sum.v2"]
    assert config.read_specs([], file, {})["sum.v2"].table == written


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names nothing to serve"),
        ("[models.m]\npath = add.onnx", "Invalid value (at line 2"),
        ("[model.m]", "model: there is no such key; did you mean models?"),
        ('[models]\npath = "add.onnx"', "[models] path: expected a table"),
        ("[models.m]", "[models.m] path: this key is required"),
        ('[models.m]\npath = ""', "[models.m] path: Expected `str` of length >= 1"),
        ('[models.v1.5]\npath = "add.onnx"', "[models.v1] 5: there is no such key; a name with"),
        ('[models."a/b"]\npath = "add.onnx"', "[models.\"a/b\"]: 'a/b' cannot name a model"),
        (MODEL + FUNCTION.replace(".f]", ".m]").replace("CALL", "a:b"), "two models are named"),
        (MODEL + "wrokers = 2", "[models.m] wrokers: there is no such key; did you mean workers?"),
        (MODEL + 'workers = "2"', "[models.m] workers: Expected `int`, got `str`"),
        (MODEL + "workers = 0", "[models.m] workers must be a whole number"),
        (MODEL + 'overflow = "drop"', "[models.m] overflow must be 'wait' or 'reject'"),
        (MODEL + "batching = { size = 2 }", "[models.m] batching.size: there is no such key"),
        (MODEL + "batching = { max_size = 0 }", "[models.m] batching.max_size must"),
        (MODEL + "batching = { maxsize = 2 }", "no such key; did you mean max_size?"),
        (MODEL + 'batching.max_size = "2"', "[models.m] batching.max_size: Expected `int`, got"),
        (MODEL + 'batching.examples = ["none.npz"]', "[models.m] batching.examples: [Errno 2]"),
        (MODEL + "state = { y = 1 }", "[models.m] state[...]: Expected `str`, got `int`"),
        (MODEL + "engine_options.custom_op_libraries = 1", "[models.m] engine_options: Expected"),
        (FUNCTION.replace("shape", "shap"), "inputs[0].shap: there is no such key; did you mean"),
        (FUNCTION.replace(", shape = [1]", ""), "inputs[0].shape: this key is required"),
        (MODEL + 'examples = ["none.npz"]', "[models.m] examples: [Errno 2]"),
        (MODEL + 'input_shapes = { a = ["many"] }', "[models.m] input_shapes: a size is"),
        (GENERATOR + "workers = 2", "[generators.g] workers: there is no such key"),
        (GENERATOR + "max_streams = 0", "[generators.g] max_streams must be"),
        (MODEL + 'engine = "fast"', "[models.m] engine must be"),
        (GENERATOR + "max_run_seconds = 0", "[generators.g] max_run_seconds must be"),
        # These are found only when the model loads.
        ('[models.m]\npath = "none.onnx"', "[models.m] path: cannot read"),
        (MODEL + 'device = "tpu"', "[models.m] device: device must be"),
        (MODEL + 'outputs = ["z"]', "[models.m] outputs: "),
        (MODEL + 'state = { y = "z" }', "[models.m] state: "),
        (MODEL + "input_shapes = { z = [1] }", "[models.m] input_shapes: "),
        (MODEL + "engine_options = { speed = 1 }", "[models.m] engine_options: unknown"),
        (MODEL + 'engine_options = { optimization = "x" }', "[models.m] engine_options: "),
        (GENERATOR, "[generators.g] path: "),
        (GENERATOR + 'precision = "int4"', "[generators.g] precision must be"),
        (EMBEDDER + 'precision = "int4"', "[embedders.e] precision must be"),
        (EMBEDDER + 'outputs = ["y"]', "[embedders.e] outputs: there is no such key"),
        (EMBEDDER + "workers = 0", "[embedders.e] workers must be"),
        (EMBEDDER, "[embedders.e]: model must be a name such as 'hf://owner/name', or a"),
        (FUNCTION, '[functions.f] call: expected such as "service:search"'),
        (FUNCTION.replace("CALL", "a:b").replace("FP32", "F32"), "inputs[0].datatype: expected"),
        (FUNCTION.replace("CALL", "absent:f"), "[functions.f] call: call cannot import 'absent'"),
        (FUNCTION.replace("CALL", "raising:f"), "ZeroDivisionError: division by zero ("),
        (FUNCTION.replace("CALL", "wrong:absent"), "has no attribute 'absent'"),
        (FUNCTION.replace("CALL", "wrong:plain"), "this one is not async"),
        (FUNCTION.replace("CALL", "wrong:short"), "must name an `async def short(inputs, models)`"),
    ],
)
def test_an_error_names_the_file_the_table_and_the_key(text, message, tmp_path, capfd, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # So that the server's own change is undone.
    (tmp_path / "add.onnx").write_bytes(onnx_models.add())
    (tmp_path / "raising.py").write_text("1 / 0")
    (tmp_path / "wrong.py").write_text("def plain(a, b): ...\nasync def short(a): ...")
    (file := tmp_path / "server.toml").write_text(text)
    assert main(["serve", "--port=0", "--config", str(file)]) == 1
    out, err = capfd.readouterr()
    assert not out and re.fullmatch(
        f"asyncnnfw: error: {file}.*{re.escape(message)}.*\n(  .*\n)*", err
    )

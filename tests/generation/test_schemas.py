"""An answer fits its schema, and a call its tool's, whatever the model would rather write."""

import asyncio
import json
import threading
from random import Random

import pytest
from support.needs import package
from support.random_schemas import random_schema
from support.scripts import CHANNELS, LLAMA, PLAIN, TAGGED, function, write_script

from asyncnnfw import DeadlineError, InputError, open_generator

pytestmark = pytest.mark.asyncio

validate = package("jsonschema").validate
HELLO = [{"role": "user", "content": "Hello"}]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
FORMS = {
    "plain": {"template": PLAIN},
    "llama": {"template": LLAMA, "special": ["<|python_tag|>"]},
    "tags": {"template": TAGGED},
    "special tags": {"template": TAGGED, "special": TAGS},
    "channels": {"template": TAGGED, "special": CHANNELS, "end": "<|return|>"},
}


@pytest.mark.parametrize("form", FORMS)
async def test_a_model_that_writes_at_random_fits_random_schemas(tmp_path, form):
    async def check(seed):
        schema = random_schema(Random(seed))
        settings = {"temperature": 1, "seed": seed, "max_tokens": 400, "stop": ['"', "1"]}
        tools = [function("ü.x", value=schema), function("now")]
        answer = await generator.run(HELLO, schema=schema, stop_token_ids=[34], **settings)
        if answer.finish_reason != "length":
            validate(json.loads(answer.text), schema)
        called = await generator.run(HELLO, tools=tools, tool_choice=tools[0], **settings)
        if called.finish_reason != "length":
            (call,) = called.tool_calls
            assert (called.text, call.name) == ("", tools[0]["function"]["name"])
            validate(call.arguments, tools[0]["function"]["parameters"])
        return answer.finish_reason, called.finish_reason

    async with open_generator(write_script(tmp_path, **FORMS[form]), threads=1) as generator:
        reasons = await asyncio.gather(*map(check, range(40)))
    assert reasons.count(("stop", "tool_calls")) >= 8


@pytest.mark.parametrize("special", [(), TAGS], ids=["text", "special"])
@pytest.mark.parametrize("options", [{}, {"enable_thinking": True}])
async def test_a_model_may_reason_before_it_fits_a_schema(tmp_path, special, options):
    folder = write_script(tmp_path, '<think>\nHm {.</think>\n\n{"a": 1} So.', TAGGED, special)
    async with open_generator(folder) as generator:
        got = await generator.run(HELLO, schema={"type": "object"}, template_options=options)
    assert (got.reasoning, got.text, got.finish_reason) == ("Hm {.", '{"a": 1}', "stop")


async def test_with_tools_and_a_schema_a_reply_is_a_call_or_else_fits(tmp_path):
    settings = {"tools": [function("now")], "schema": {"type": "object"}}
    call = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    for says, count in (call, 1), ('{"a": "<tool_call>now</tool_call>"}', 0):
        async with open_generator(write_script(tmp_path, says, TAGGED)) as generator:
            got = await generator.run(HELLO, **settings)
        assert (got.text, len(got.tool_calls)) == ("" if count else says, count)


@pytest.mark.parametrize(
    ("says", "schema"),
    [
        ('{"a":1,"\\u0061":"x"}', {"properties": {"a": {"type": "integer"}}}),
        (str(2**63), {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
        ('{"p1":1,"p989":"x"}', {"properties": {f"p{i}": {"type": "integer"} for i in range(990)}}),
    ],
    ids=range(3),
)
async def test_a_model_cannot_slip_past_its_schema(tmp_path, says, schema):
    async with open_generator(write_script(tmp_path, says)) as generator:
        got = await generator.run(HELLO, schema=schema, logit_bias={10: -1, 32: -1, 34: 1, 125: 2})
    validate(json.loads(got.text), schema)


async def test_a_timeout_counts_the_wait_for_a_schema(tmp_path, monkeypatch):
    async with open_generator(write_script(tmp_path)) as generator:
        resume = threading.Event()
        monkeypatch.setattr(generator._compiler, "constrain", lambda *_: resume.wait())
        with pytest.raises(DeadlineError, match="before it was queued"):
            await generator.run(HELLO, schema={}, timeout=0.01)
        resume.set()


async def test_a_schema_ends_its_answer_and_leaves_other_streams_alone(tmp_path):
    async with open_generator(write_script(tmp_path, "Plain words")) as generator:
        constant = {"schema": {"const": [1]}, "logit_bias": {10: -1, 32: -1}, "ignore_eos": True}
        runs = (
            generator.run(HELLO),
            generator.run("a text", max_tokens=3, **constant),
            generator.run(HELLO, max_tokens=2, **constant),
        )
        results = [(each.text, each.finish_reason) for each in await asyncio.gather(*runs)]
    assert results == [("Plain words", "stop"), ("[1]", "stop"), ("[1", "length")]


def chain(length):
    steps = {str(i): {"items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(length): {}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("object", "as a dict"),
        ({"type": "thing"}, "thing"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {}, "x-guidance": {"lenient": True}}, "not"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"enum": [*range(100_000)]}, "262144 characters"),
        ({"required": [*map(str, range(2000))]}, "1000 parts"),
        (chain(4000), "1000 parts"),
        ({"properties": dict.fromkeys(map(str, range(15_000)), True)}, "1000 parts"),
        ({"enum": [1234567890123456789]}, "an integer beyond"),
        ({"minimum": 2**53 + 1}, "an integer beyond"),
    ],
    ids=range(14),
)
async def test_a_schema_that_cannot_be_enforced_is_refused(tmp_path, schema, message):
    async with open_generator(write_script(tmp_path), isolation="thread") as generator:
        with pytest.raises(InputError, match=f"^schema .*{message}"):
            await generator.run(HELLO, schema=schema)
        assert generator.stats().batches == 0


@pytest.mark.parametrize(
    "schema",
    [
        chain(498),
        {"const": "ab" * 100_000},
        {"type": "string", "pattern": "a?" * 100_000},
        {"type": "string", "pattern": "(" * 50_000 + ")" * 50_000},
        {"enum": ["a" * i for i in range(700)]},
        {"const": [0] * 80_000},
        {"type": "array", "prefixItems": [True] * 40_000},
        {"allOf": [True] * 40_000},
    ],
    ids=range(8),
)
async def test_the_largest_schemas_end_in_tokens_or_an_error(tmp_path, schema):
    async with open_generator(write_script(tmp_path), isolation="thread") as generator:
        try:
            assert (await generator.run(HELLO, schema=schema, max_tokens=5, temperature=1)).ids
        except InputError as error:
            assert "schema" in str(error)

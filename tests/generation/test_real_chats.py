"""SmolLM2 fits schemas and calls tools. `make language-models` exports it."""

import asyncio
import json
from random import Random

import pytest
from support import language_models
from support.needs import missing, package
from support.random_schemas import random_schema
from support.scripts import function

from asyncnnfw import open_generator

pytestmark = [pytest.mark.asyncio, pytest.mark.timeout(600)]


async def test_a_real_model_fits_random_schemas_and_calls_a_tool():
    if not (folder := language_models.FOLDER / "smollm2").is_dir():
        missing("smollm2 is not exported; run `make language-models`")
    validate = package("jsonschema").validate
    chat = [{"role": "user", "content": "What is the weather in Oslo? Answer in JSON."}]
    schemas = [random_schema(Random(seed)) for seed in range(30)]
    tools = [function("weather", city={"type": "string", "maxLength": 20})]
    async with open_generator(folder, share_cache=True, threads=1) as generator:
        called, *answers = await asyncio.gather(
            generator.run(chat, tools=tools, tool_choice="required"),
            *(
                generator.run(chat, schema=each, temperature=1, seed=0, max_tokens=None)
                for each in schemas
            ),
        )
    for schema, answer in zip(schemas, answers, strict=True):
        assert answer.finish_reason == "stop"
        validate(json.loads(answer.text), schema)
    assert [(call.name, call.arguments) for call in called.tool_calls] == [
        ("weather", {"city": "Oslo"})
    ]

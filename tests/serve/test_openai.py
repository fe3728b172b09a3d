"""Generators behind OpenAI's routes, with the `openai` package as the client."""

import asyncio
import hashlib
import json
import random
import socket
import threading

import anyio
import httpx
import openai
import pytest
import uvicorn
from fastapi import FastAPI
from support.decoders import FAILS, Reference, write_decoder
from support.serving import DIGITS, metric, reload, server, wait_until

from asyncnnfw import open_generator
from asyncnnfw.serve import create_app
from asyncnnfw.serve._http.app import build_app
from asyncnnfw.serve._limits import Limits
from asyncnnfw.serve._repository import Repository

# The client has deprecated its method for /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CONFIG = """
[generators.letters]
path = "letters"

[generators.one]
path = "letters"
max_streams = 1
max_queue = 1

[generators.scripted]
path = "scripted"

[generators.failing]
path = "failing"

[functions.shout]
call = "service:shout"
inputs = [{ name = "text", datatype = "BYTES", shape = [1] }]
outputs = [{ name = "text", datatype = "BYTES", shape = [1] }]
"""
SERVICE = """
async def shout(inputs, models):
    generation = await models["scripted"].run(inputs["text"][0].decode())
    return {"text": [generation.text.upper()]}
"""
SCRIPT = 'Grüß 😀 "dich"\n\ndata: [DONE]\n\n'
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"model": "one", "messages": HELLO}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openai")
    write_decoder(folder / "letters", context=2**20)
    write_decoder(folder / "scripted", "plain", says=SCRIPT)
    write_decoder(folder / "failing", says=[*b"ab", FAILS, *b"cd"])
    (folder / "service.py").write_text(SERVICE)
    (folder / "server.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def http(folder):
    with server(DIGITS, "--config", folder / "server.toml", "--threads=1") as (process, http):
        yield http
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (0, "")


def client_of(http, key="none"):
    plain = httpx.Client(trust_env=False)
    url = http.base_url.join("/v1")
    return openai.OpenAI(base_url=str(url), api_key=key, max_retries=0, http_client=plain)


@pytest.fixture
def client(http):
    with client_of(http) as client:
        yield client


def greedy(folder, prompt, count):
    return bytes(Reference(folder).greedy(prompt, count)).decode()


def ask_endlessly(address, prefix="", stream=False):
    body = json.dumps(ENDLESS | {"stream": stream})
    head = f"POST {prefix}/v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}"
    connection = socket.create_connection(address)
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def outcomes(http, outcome):
    return metric(http, f'asyncnnfw_requests_total{{model="one",outcome="{outcome}"}}')


def test_generators_are_listed_with_their_hashes_and_sessions_are_not(client, http, folder):
    assert [model.id for model in client.models.list()] == ["letters", "one", "scripted", "failing"]
    model = client.models.retrieve("scripted")
    digest = hashlib.sha256((folder / "scripted" / "model.onnx").read_bytes()).hexdigest()
    assert (model.max_model_len, model.parameters["sha256"]) == (256, digest)
    assert http.get("/v2/models/scripted").json()["parameters"] == model.parameters
    for path in "scripted/ready", "scripted/config", "stats":
        assert http.get(f"/v2/models/{path}").is_success
    refused = http.post("/v2/models/scripted/infer", json={"inputs": []})
    assert refused.status_code == 400 and "/v1/completions" in refused.text
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/other")
    with pytest.raises(openai.BadRequestError, match="does not generate text"):
        client.completions.create(model="digits", prompt="a")


@pytest.mark.parametrize("prompt", ["The sky", ["The sky"], [*b"The sky"], [[*b"The sky"]]])
def test_a_completion_is_the_models_own_whole_or_streamed(client, folder, prompt):
    expected, asked = greedy(folder / "letters", "The sky", 16), {"prompt": prompt}
    whole = client.completions.create(model="letters", temperature=0, **asked)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (7, 23)
    chunks = [*client.completions.create(model="letters", top_p=0, stream=True, **asked)]
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 16 + ["length"]


def test_a_chat_goes_through_the_template_and_its_next_turn_reuses_the_cache(client, folder):
    system = "Be brief. " * 20
    parts = [{"type": "text", "text": text} for text in ("Hel", "lo")]
    messages = [{"role": "developer", "content": system}, {"role": "user", "content": parts}]
    ids = [257, *b"system:", *system.encode(), 256, 257, *b"user:Hello", 256, 257, *b"assistant:"]
    expected = greedy(folder / "letters", ids, 10)
    asked = {"model": "letters", "temperature": 0, "max_completion_tokens": 10, "user": "me"}
    whole = client.chat.completions.create(messages=messages, **asked)
    assert (whole.choices[0].message.content, whole.usage.prompt_tokens) == (expected, len(ids))

    # This helper of the client's checks that the chunks add up to a message.
    usage = {"include_usage": True}
    with client.chat.completions.stream(messages=messages, stream_options=usage, **asked) as stream:
        *_, last = (event for event in stream if event.type == "chunk")
    message = last.snapshot.choices[0].message
    assert (message.role, message.content) == ("assistant", expected)
    assert (last.chunk.choices, last.chunk.usage.completion_tokens) == ([], 10)

    messages += [whole.choices[0].message.model_dump(), {"role": "user", "content": "More"}]
    second = client.chat.completions.create(messages=messages, **asked)
    assert second.usage.prompt_tokens_details.cached_tokens >= len(system)


def test_requests_share_a_cache_only_if_they_give_the_same_keys(client):
    def cached(**keys):
        reply = client.completions.create(model="letters", prompt="k" * 40, extra_body=keys)
        return reply.usage.prompt_tokens_details.cached_tokens

    names = "cache_salt", "prompt_cache_key", "user", "safety_identifier"
    keyed = [{name: "ab"} for name in names] + [{"cache_salt": "a", "prompt_cache_key": "b"}]
    assert [cached(**keys) for keys in [{}, {"user": ""}, *keyed]] == [0] * 7
    assert [cached(**keys) for keys in [{}, {"user": ""}, *keyed]] == [0, 0] + [32] * 5


@pytest.mark.parametrize(
    ("stop", "text"), [(None, SCRIPT), ("dich", 'Grüß 😀 "'), (["x", "G"], "")]
)
def test_text_stays_whole_and_ends_at_a_stop(client, stop, text):
    asked = {"model": "scripted", "prompt": "?", "max_tokens": 10**30, "stop": stop}
    (choice,) = client.completions.create(**asked).choices
    assert (choice.text, choice.finish_reason) == (text, "stop")
    choices = [chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)]
    assert ("".join(each.text for each in choices), choices[-1].finish_reason) == (text, "stop")


def test_sampling_is_on_by_default_and_follows_the_seed(client):
    def text(**options):
        return client.completions.create(model="letters", prompt="a", **options).choices[0].text

    assert text(seed=0) == text(seed=0) != text(seed=-1) == text(seed=-1, extra_body={"top_k": -1})
    assert text() != text()
    assert text(extra_body={"top_k": 1}) == text(top_p=1e-9) == text(temperature=0)


def test_parameters_that_ask_for_nothing_are_accepted(http):
    neutral = {"n": 1, "frequency_penalty": 0.0, "logprobs": False, "tools": [], "logit_bias": {}}
    neutral |= {"keep_alive": "5m", "reasoning_effort": "low", "min_p": 0, "verbosity": "low"}
    neutral |= {"response_format": {"type": "text"}, "user": "me", "stop": [], "unheard_of": None}
    body = json.dumps({"model": "letters", "messages": HELLO, "max_tokens": 1} | neutral, indent=1)
    assert http.post("/v1/chat/completions", content=body.encode("utf-8-sig")).is_success


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("n", 129),
        ("presence_penalty", 2.5),
        ("logprobs", 0),
        ("top_logprobs", 2),
        ("logit_bias", {"260": 5}),
        ("logit_bias", {"a": 5}),
        ("stop_token_ids", [260]),
        ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
        ("tools", [[]] * 300_000),
        ("tool_choice", "required"),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}),
        ("chat_template_kwargs", {"tools": []}),
        ("min_p", 0.5),
        ("unheard_of", 1),
        ("prompt", "text"),
        ("max_tokens", 0),
        ("temperature", "hot"),
        ("stop", ["x"] * 65),
        ("messages", []),
        ("messages", [{"role": "function", "content": "4"}]),
        ("messages", [{"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_parameter_that_is_not_honoured_is_named_in_a_400(client, key, value):
    with pytest.raises(openai.BadRequestError, match=key) as caught:
        client.chat.completions.create(model="scripted", messages=HELLO, extra_body={key: value})
    assert (caught.value.param, caught.value.type) == (key, "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("asked", "status", "message"),
    [
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "a" * 300}, 400, "context holds 256"),
        ({"prompt": "a" * 2 * 10**6}, 400, "context holds 256"),
        ({"prompt": [260]}, 400, "vocabulary"),
        ({"prompt": ["a", ""]}, 400, "empty"),
        ({"prompt": ["a"] * 65, "n": 2}, 400, "128 choices"),
        ({"prompt": []}, 400, "empty"),
        ({"echo": True}, 400, "'echo' is not supported"),
        ({"temperature": -1}, 400, "must be a number"),
        ({"model": "other"}, 404, "no model is named"),
        ({"prompt": "a" * 2**21}, 413, "over the limit"),
        ({"prompt": [FAILS]}, 500, "Gather"),
    ],
)
def test_an_error_before_the_first_token_has_its_status(client, asked, status, message, stream):
    with pytest.raises(openai.APIStatusError, match=message) as caught:
        client.completions.create(**{"model": "scripted", "prompt": "a"} | asked, stream=stream)
    assert caught.value.status_code == status


def test_a_failure_in_mid_stream_is_its_last_event(client):
    texts = []
    with pytest.raises(openai.APIError, match="Gather"):
        for chunk in client.completions.create(model="failing", prompt="?", stream=True):
            texts.append(chunk.choices[0].text)
    assert texts == ["a", "b"]


def test_a_disconnect_frees_the_slot_or_the_place_in_the_queue(client, http):
    address = http.base_url.host, http.base_url.port
    with client.chat.completions.create(**ENDLESS, stream=True) as chunks:
        next(chunks)
        with ask_endlessly(address):
            wait_until(lambda: metric(http, 'asyncnnfw_queued_requests{model="one"}') == 1)
            with pytest.raises(openai.InternalServerError, match="503"):
                client.chat.completions.create(**ENDLESS)
        wait_until(lambda: outcomes(http, "cancelled") == 1)
    wait_until(lambda: outcomes(http, "cancelled") == 2)
    with ask_endlessly(address):
        wait_until(lambda: metric(http, 'asyncnnfw_running_streams{model="one"}') == 1)
    wait_until(lambda: outcomes(http, "cancelled") == 3)
    assert client.chat.completions.create(**ENDLESS, max_tokens=2).usage.completion_tokens == 2
    assert [outcomes(http, name) for name in ("completed", "cancelled", "rejected")] == [1, 3, 1]


@pytest.mark.asyncio
async def test_concurrent_clients_each_get_their_own_answer_and_tokens_are_counted(http, folder):
    def counts():
        name = 'asyncnnfw_tokens_total{{kind="{}",model="letters"}}'
        return [metric(http, name.format(kind)) for kind in ("prompt", "generated")]

    async def text(prompt):
        asked = {"model": "letters", "prompt": prompt, "temperature": 0, "stream": True}
        chunks = await client.completions.create(**asked)
        return "".join([chunk.choices[0].text async for chunk in chunks])

    prompts, before = [letter * n for n, letter in enumerate("abcdefghij" * 2, 1)], counts()
    url, plain = str(http.base_url.join("/v1")), httpx.AsyncClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=url, api_key="none", http_client=plain) as client:
        texts = await asyncio.gather(*map(text, prompts))
    assert texts == [greedy(folder / "letters", prompt, 16) for prompt in prompts]
    assert counts() == [before[0] + 210, before[1] + 20 * 16]
    assert metric(http, 'asyncnnfw_batching_enabled{device="cpu",model="letters"}') == 1
    assert metric(http, 'asyncnnfw_responses_total{model="letters",protocol="http",status="200"}')


def test_a_function_can_use_a_generator(http):
    text = {"name": "text", "datatype": "BYTES", "shape": [1], "data": ["?"]}
    response = http.post("/v2/models/shout/infer", json={"inputs": [text]})
    assert response.json()["outputs"][0]["data"] == [SCRIPT.upper()]


def test_no_random_request_is_a_500(http):
    source, statuses = random.Random(0), set()
    keys = "model", "prompt", "messages", "max_tokens", "temperature", "top_p", "top_k", "seed"
    keys += "stop", "stream", "stream_options", "ignore_eos", "n", "logit_bias", "\ud800"
    keys += "tools", "tool_choice", "response_format", "logprobs", "top_logprobs"
    keys += "chat_template_kwargs", "stop_token_ids", "presence_penalty", "repetition_penalty"
    atoms = [None, True, 0, 1, -1, 0.5, 1e308, 1e-320, 2**64, -(10**40), float("nan")]
    atoms += ["", "a", "user", "text", "\0", "\ud800", "é" * 2000]

    def value(depth=0):
        kind, size = source.random() + depth / 5, source.randint(0, 2)
        if kind < 0.2:
            return [value(depth + 1) for _ in range(size)]
        names = source.sample(["role", "content", "type", "text", "name", "tool_calls"], size)
        return {name: value(depth + 1) for name in names} if kind < 0.35 else source.choice(atoms)

    for _ in range(800):
        message = HELLO[0] | {source.choice(["name", "name", "role", "content"]): value()}
        path, asked = source.choice(
            [("completions", {"prompt": "a"}), ("chat/completions", {"messages": [message]})]
        )
        asked |= {"model": "scripted", "max_tokens": 2, source.choice(keys): value()}
        body = bytearray(json.dumps(asked).encode())
        if source.random() < 0.3:
            at = source.randrange(len(body))
            body[at : at + 1] = source.choice([b"", source.randbytes(1), b"[" * 10**4])
        response = http.post(f"/v1/{path}", content=bytes(body))
        assert response.is_success or response.json()["error"]["message"]
        statuses.add(response.status_code)
    assert statuses == {200, 400, 404}


def test_sighup_replaces_a_generator_while_its_streams_go_on(tmp_path, monkeypatch):
    def ask(**options):
        return client.completions.create(model="m-0.5", prompt="a", temperature=0, **options)

    monkeypatch.setenv("ASYNCNNFW_TOKEN", "secret")
    folder = write_decoder(tmp_path / "m-0.5", context=2**20)
    old = greedy(folder, "a", 16)
    with server(folder, "--threads=1") as (process, http), client_of(http, "secret") as client:
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        first = client.models.retrieve("m-0.5").parameters
        (folder / "model.onnx").touch()
        assert reload(process) == ["The reload is over: 0 changed, 0 failed"]

        with ask(stream=True, max_tokens=2**20) as chunks:
            assert "".join(next(chunks).choices[0].text for _ in range(16)) == old
            write_decoder(folder, context=2**20, seed=1)
            assert reload(process)[0] == "Reloaded m-0.5"
            assert ask().choices[0].text == (new := greedy(folder, "a", 16)) != old
            assert next(chunks).choices[0].finish_reason is None
        second = client.models.retrieve("m-0.5").parameters
        assert second["sha256"] != first["sha256"]

        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
        assert reload(process)[0] == "Reloaded m-0.5"
        third = client.models.retrieve("m-0.5").parameters

        folder.rename(tmp_path / "away")
        assert "m-0.5 keeps its old model" in reload(process)[0] and ask().choices[0].text == new
        (tmp_path / "away").rename(folder)
        assert third["sha256"] == second["sha256"] and third != second

        (folder / "tokenizer.json").write_text("{")
        assert "keeps its old model" in reload(process)[0]
        assert (ask().choices[0].text, client.models.retrieve("m-0.5").parameters) == (new, third)


def in_process(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")


@pytest.mark.anyio
async def test_create_app_takes_a_generator_on_any_loop(folder):
    async with open_generator(folder / "scripted") as generator:
        async with in_process(create_app({"m": generator})) as http:
            asked = {"model": "m", "prompt": "?", "max_tokens": 99}
            whole = await http.post("/v1/completions", json=asked)
            events = await http.post("/v1/completions", json=asked | {"stream": True})
    assert whole.json()["choices"][0]["text"] == SCRIPT
    assert events.headers["content-type"] == "text/event-stream"
    assert events.text.endswith('"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')


@pytest.mark.asyncio
@pytest.mark.parametrize("stream", [False, True])
async def test_a_disconnect_frees_the_slot_in_an_app_of_ones_own(folder, stream):
    async def until(condition):
        while not condition():
            await asyncio.sleep(0.01)

    async with open_generator(folder / "letters", threads=1) as generator:
        (app := FastAPI()).mount("/own", create_app({"one": generator}))
        host = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(host.serve([listener]))
            with ask_endlessly(listener.getsockname(), "/own", stream):
                await until(lambda: generator.stats().generated_tokens > 1)
            await until(lambda: generator.stats().cancelled == 1)
            host.should_exit = True
            await serving


@pytest.mark.asyncio
async def test_a_prompt_that_is_being_tokenized_survives_a_reload(folder, monkeypatch):
    begun, resume = threading.Event(), threading.Event()

    def encode(*_):
        begun.set()
        resume.wait()
        return [1]

    async with open_generator(folder / "letters") as old, open_generator(folder / "letters") as new:
        monkeypatch.setattr(old._loaded.tokenizer, "encode", encode)
        async with in_process(build_app(Repository(served := {"m": old}), Limits())) as http:
            asked = {"model": "m", "prompt": "a" * 2001, "max_tokens": 1}
            answer = asyncio.create_task(http.post("/v1/completions", json=asked))
            await anyio.to_thread.run_sync(begun.wait)
            served["m"] = new
            await old.aclose()
            resume.set()
            assert (await answer).json()["usage"]["prompt_tokens"] == 2001

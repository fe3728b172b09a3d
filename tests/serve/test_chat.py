"""Tools, JSON, reasoning and several choices, as OpenAI's client and LangChain ask for them."""

import json
from typing import Literal

import httpx
import openai
import pydantic
import pytest
from support.decoders import write_decoder
from support.needs import package
from support.scripts import TAGGED, function, write_script
from support.serving import server

# The client has deprecated its method for /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [function("weather", city={"type": "string"})]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
CALLS = f"<think>\nI need it.\n</think>\n\nOne moment.\n{CALL % 'Oslo'}\n{CALL % 'Köln'}"


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    is_sure: bool


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    models = [
        write_script(folder / "caller", CALLS, TAGGED),
        write_decoder(folder / "letters", context=4096),
    ]
    with server(*models, "--threads=1") as (_, http):
        yield str(http.base_url.join("/v1"))


@pytest.fixture
def connection(url):
    with httpx.Client(trust_env=False) as plain:
        yield {"base_url": url, "api_key": "none", "max_retries": 0, "http_client": plain}


@pytest.fixture
def client(connection):
    return openai.OpenAI(**connection)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    """Gives a chat's completion. The client itself puts a streamed one together."""

    def streamed(**asked):
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in client.chat.completions.create(stream=True, stream_options=usage, **asked):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return client.chat.completions.create if request.param == "whole" else streamed


def test_calls_and_reasoning_come_apart_from_the_answer_and_can_be_sent_back(ask):
    (choice,) = ask(model="caller", messages=HELLO, tools=TOOLS).choices
    message, calls = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content) == ("I need it.", "One moment.")
    assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Oslo", "Köln"]
    assert choice.finish_reason == "tool_calls" and len({call.id for call in calls}) == 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sun"} for call in calls]
    chat = [*HELLO, message.model_dump(), *results]
    later = ask(model="caller", messages=chat, tools=TOOLS, parallel_tool_calls=False)
    assert len(later.choices[0].message.tool_calls) == 1


def test_the_templates_options_reach_it(ask):
    options = {"chat_template_kwargs": {"enable_thinking": True}}
    usual, begun = (ask(model="caller", messages=HELLO, extra_body=each) for each in ({}, options))
    assert begun.usage.prompt_tokens == usual.usage.prompt_tokens + len("<think>\n")
    assert begun.choices[0].message.reasoning_content == "I need it."


def test_a_required_tool_is_called_by_a_model_that_knows_no_tools(ask):
    tools = [function("roll", sides={"enum": [6, 20]}), function("pass")]
    for wanted in "required", {"type": "function", "function": {"name": "roll"}}:
        (choice,) = ask(model="letters", messages=HELLO, tools=tools, tool_choice=wanted).choices
        ((name, arguments),) = [
            (call.function.name, json.loads(call.function.arguments))
            for call in choice.message.tool_calls
        ]
        assert not choice.message.content and choice.finish_reason == "tool_calls"
        assert (name, arguments) in [("roll", {"sides": 6}), ("roll", {"sides": 20})] or (
            (wanted, name, arguments) == ("required", "pass", {})
        )


def test_each_choice_has_its_own_tokens_and_logprobs(ask):
    asked = {"model": "letters", "messages": HELLO, "max_tokens": 70}
    reply = ask(**asked, n=20, seed=5, logprobs=True, top_logprobs=2)
    assert [choice.index for choice in reply.choices] == [*range(20)]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (23, 20 * 70)
    for choice in reply.choices[0], reply.choices[19]:
        alone = ask(**asked, seed=5 + choice.index).choices[0]
        assert choice.message.content == alone.message.content and alone.logprobs is None
        entries = choice.logprobs.content
        assert (
            bytes(byte for each in entries for byte in each.bytes).decode() == alone.message.content
        )
        for each in entries:
            first, second = each.top_logprobs
            assert 0 > first.logprob >= max(second.logprob, each.logprob)


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_each_get_their_choices(client, stream):
    def texts(prompt, **more):
        asked = {"model": "letters", "prompt": prompt, "temperature": 0, "logprobs": 1, **more}
        replies, found = client.completions.create(**asked, stream=stream), {}
        for choice in (
            each for reply in (replies if stream else [replies]) for each in reply.choices
        ):
            assert "".join(choice.logprobs.tokens) == choice.text
            assert [[*top.values()] for top in choice.logprobs.top_logprobs] == [
                [value] for value in choice.logprobs.token_logprobs
            ]
            found[choice.index] = found.get(choice.index, "") + choice.text
        return [text for _, text in sorted(found.items())]

    assert texts(["one", [*b"two"]], n=2) == texts("one") * 2 + texts("two") * 2


def test_a_bias_and_a_stop_token_are_honoured(ask):
    asked = {"model": "letters", "messages": HELLO, "max_tokens": 3, "logit_bias": {"33": 100}}
    assert ask(**asked).choices[0].message.content == "!!!"
    (choice,) = ask(**asked, extra_body={"stop_token_ids": [33]}).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")


def test_the_client_parses_structured_output(client):
    asked = {"model": "letters", "messages": HELLO}
    reply = client.chat.completions.parse(**asked, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    closing = {"response_format": {"type": "json_object"}, "logit_bias": {"125": 100}}
    assert client.chat.completions.create(**asked, **closing).choices[0].message.content == "{}"


def test_langchain_calls_tools_and_gets_structured_output(connection):
    def weather(city: str) -> str:
        """Tells the weather."""

    chat = package("langchain_openai").ChatOpenAI
    caller = chat(model="caller", presence_penalty=0.1, **connection).bind_tools([weather])
    first, *rest = caller.stream("Hello")
    for message in caller.invoke("Hello"), sum(rest, first):
        assert [call["args"] for call in message.tool_calls] == [{"city": "Oslo"}, {"city": "Köln"}]
    for method in "json_schema", "function_calling":
        judge = chat(model="letters", **connection).with_structured_output(Verdict, method=method)
        assert isinstance(judge.invoke("Hello"), Verdict)

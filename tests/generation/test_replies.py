"""A chat's reply is taken apart into reasoning, answer and calls, and nothing of it is lost."""

import json

import pytest
from support.scripts import CHANNELS, LLAMA, PLAIN, TAGGED, function, write_script

from asyncnnfw import InputError, ToolCall, open_generator

pytestmark = pytest.mark.asyncio

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [function("weather", city={"type": "string"}), function("now")]
OSLO, NOW = ("weather", {"city": "Oslo"}), ("now", {})
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
markers = pytest.mark.parametrize("special", [(), TAGS], ids=["text", "special"])


def call(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments})


def tagged(*given):
    return f"<tool_call>\n{call(*given)}\n</tool_call>"


async def reply(folder, prompt=HELLO, **settings):
    async with open_generator(folder, isolation="thread", threads=1) as generator:
        got = await generator.run(prompt, **settings)
    calls = [(each.name, each.arguments) for each in got.tool_calls]
    return got.reasoning, got.text, calls, got.finish_reason


@markers
@pytest.mark.parametrize(
    ("says", "settings", "reasoning", "text"),
    [
        ("<think>\nTwo <b> two.\n</think>\n\nFour. ", {}, "Two <b> two.", "Four. "),
        ("\n<think></think>Four.", {}, "", "Four."),
        ("<think>Two and", {}, "Two and", ""),
        (" <thin ice", {}, "", " <thin ice"),
        ("< think>", {}, "", "< think>"),
        ("<think>\nHm.</think>Yes.", {"enable_thinking": True}, "Hm.", "Yes."),
        ("<think></think>Yes.", {"enable_thinking": False}, "", "Yes."),
    ],
)
async def test_reasoning_is_kept_apart(tmp_path, special, says, settings, reasoning, text):
    folder = write_script(tmp_path, says, TAGGED, special)
    assert await reply(folder, template_options=settings) == (reasoning, text, [], "stop")


async def test_only_the_start_of_a_chats_reply_can_be_reasoning(tmp_path):
    says = "Write <think> and </think>."
    assert (await reply(write_script(tmp_path, says)))[:2] == ("", says)
    folder = write_script(tmp_path, says := "<think>a</think>b")
    assert (await reply(folder, "<|reply|>"))[:2] == ("", says)


@markers
@pytest.mark.parametrize(
    ("says", "text", "calls"),
    [
        (tagged(*OSLO), "", [OSLO]),
        (f"Let me see.\n{tagged(*OSLO)}\n{tagged(*NOW)}\n", "Let me see.", [OSLO, NOW]),
        (f"<think>{tagged(*NOW)}</think>{tagged(*OSLO)}", "", [OSLO]),
        (f"<tool_call>{call(*OSLO)}", "", [OSLO]),
        ('<tool_call>{"name": "now"}</tool_call>', "", [NOW]),
        (tagged("weather", '{"city": "Oslo"}'), "", [OSLO]),
        (
            "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>",
            "",
            [OSLO],
        ),
        ("<tool_call>now\n</tool_call>", "", [NOW]),
        ("No tool. \n", "No tool. \n", []),
        (call(*OSLO), call(*OSLO), []),
    ],
)
async def test_calls_between_tags(tmp_path, special, says, text, calls):
    got = await reply(write_script(tmp_path, says, TAGGED, special), tools=TOOLS)
    assert got[1:] == (text, calls, "tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    "says",
    [
        "So: <tool_call>{oops}</tool_call> and more",
        '<tool_call>{"name": "weather", "arguments": {"city": "Os',
        tagged("unknown", {}),
        tagged("now", [1]),
        tagged("now", {"x": float("nan")}),
        tagged("now", {"x": "\ud800"}),
        "<tool_call>" + "[" * 2000,
        "<tool_call></tool_call> <tool_",
        "<tool_call><function=now><parameter=x>1</function></tool_call>",
        "<tool_call>now",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>",
    ],
    ids=range(11),
)
async def test_what_is_no_call_stays_in_the_text(tmp_path, says):
    got = await reply(write_script(tmp_path, says, TAGGED), tools=TOOLS, max_tokens=None)
    assert got == ("", says, [], "stop")


async def test_arguments_between_tags_get_their_types_from_the_schema(tmp_path):
    maybe = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    tool = function(
        "f",
        a={"type": "string"},
        b={"type": "integer"},
        c=maybe,
        d=maybe,
        e={},
        f={},
        g={"$ref": "#/$defs/G"},
    )
    tool["function"]["parameters"]["$defs"] = {"G": {"enum": ["1.10"]}}
    given = {"g": "1.10", "a": "1\n 2", "b": "1", "c": "1", "d": "None", "e": "True", "f": "[1]"}
    body = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in given.items())
    folder = write_script(
        tmp_path, f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>", TAGGED
    )
    expected = {"g": "1.10", "a": "1\n 2", "b": 1, "c": "1", "d": None, "e": True, "f": [1]}
    assert (await reply(folder, tools=[tool], max_tokens=None))[2] == [("f", expected)]


async def test_an_argument_may_spell_the_closing_tag(tmp_path):
    wanted = "weather", {"city": "</tool_call>"}
    got = await reply(write_script(tmp_path, tagged(*wanted), TAGGED), tools=TOOLS)
    assert got == ("", "", [wanted], "tool_calls")


@pytest.mark.parametrize(
    ("says", "calls"),
    [
        (call(*OSLO, "parameters"), [OSLO]),
        (f"<|python_tag|>{call(*OSLO, 'parameters')}; {call(*NOW, 'parameters')}", [OSLO, NOW]),
        ('{\n "type": "function", "name": "now", "parameters": {}}', [NOW]),
        (f"[TOOL_CALLS] [{call(*OSLO)}, {call(*NOW)}]", [OSLO, NOW]),
        ('[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]now[ARGS]{}', [OSLO, NOW]),
        ('{"name": "now"}', []),
        ('{"name": "Ada", "parameters": {}}', []),
        (f"{call(*NOW)} is a call.", []),
    ],
)
async def test_calls_as_llama_and_mistral_write_them(tmp_path, says, calls):
    folder = write_script(tmp_path, says, LLAMA, ["<|python_tag|>", "[TOOL_CALLS]"])
    assert (await reply(folder, tools=TOOLS))[1:3] == ("" if calls else says, calls)


@pytest.mark.parametrize("schema", [None, {"type": "array"}])
@pytest.mark.parametrize(
    ("ending", "text", "calls"),
    [
        ("final<|message|>[4]", "[4]", []),
        (
            'commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}',
            "",
            [OSLO],
        ),
    ],
)
async def test_channels(tmp_path, ending, text, calls, schema):
    says = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>{ending}"
    folder = write_script(tmp_path, says, TAGGED, CHANNELS, end="<|return|>")
    got = await reply(folder, tools=TOOLS, schema=schema)
    assert got[:3] == ("Hm.", text, calls)


async def test_a_reply_may_be_held_to_one_call(tmp_path):
    folder = write_script(tmp_path, tagged(*OSLO) + tagged(*NOW), TAGGED)
    assert await reply(folder, tools=TOOLS, parallel_tool_calls=False) == (
        "",
        "",
        [OSLO],
        "tool_calls",
    )


@pytest.mark.parametrize(
    ("template", "settings"),
    [(TAGGED, {}), (TAGGED, {"tools": TOOLS, "tool_choice": "none"}), (PLAIN, {"tools": TOOLS})],
)
async def test_a_model_that_is_shown_no_tools_gives_a_plain_answer(tmp_path, template, settings):
    folder = write_script(tmp_path, says := tagged(*NOW), template)
    assert await reply(folder, **settings) == ("", says, [], "stop")


async def test_the_answer_is_streamed_before_it_is_whole(tmp_path):
    folder = write_script(tmp_path, "<think>ab</think>cd" + tagged(*NOW), TAGGED)
    async with open_generator(folder) as generator, generator.stream(HELLO, tools=TOOLS) as stream:
        parts = [(token.reasoning, token.text, len(token.tool_calls)) async for token in stream]
    assert [*filter(any, parts)] == [
        ("a", "", 0),
        ("b", "", 0),
        ("", "c", 0),
        ("", "d", 0),
        ("", "", 1),
    ]


AS_TEXT = '{"name": "weather", "arguments": {"city": "Oslo"}}'
STRICT_TURNS = "{% if messages[-1].role != 'user' %}{{ raise_exception('no') }}{% endif %}"


@pytest.mark.parametrize(
    "earlier",
    [
        ToolCall("1", *OSLO),
        {"id": "1", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}},
    ],
)
@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (TAGGED, f"<tool_call>{AS_TEXT}</tool_call><|end|><|start|>tool:Sun<|end|>"),
        (PLAIN, f"{AS_TEXT}<|end|><|start|>tool:Sun<|end|>"),
        (STRICT_TURNS + PLAIN, f"{AS_TEXT}<|end|><|start|>user:Sun<|end|>"),
    ],
)
async def test_earlier_calls_and_their_results_reach_any_template(
    tmp_path, earlier, template, shown
):
    called = {"role": "assistant", "content": None, "tool_calls": [earlier]}
    chat = [*HELLO, called, {"role": "tool", "tool_call_id": "1", "content": "Sun"}]
    whole = f"<|start|>user:Hello<|end|><|start|>assistant:{shown}<|reply|>"
    async with open_generator(write_script(tmp_path, "a", template)) as generator:
        assert await prompt_of(generator, chat) == await prompt_of(generator, whole)


async def test_a_template_that_shows_one_call_a_turn_gets_a_turn_for_each(tmp_path):
    def called(*ids):
        return {"role": "assistant", "tool_calls": [ToolCall(i, "now", {"n": i}) for i in ids]}

    one, two = ({"role": "tool", "tool_call_id": i, "content": f"result {i}"} for i in "12")
    template = TAGGED.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
    async with open_generator(write_script(tmp_path, "a", template)) as generator:
        got = await prompt_of(generator, [*HELLO, called("1", "2", "3"), two, one, *HELLO])
        turns = [*HELLO, called("2"), two, called("1"), one, called("3"), *HELLO]
        assert got == await prompt_of(generator, turns) and b'"n": "3"' in bytes(
            i % 256 for i in got
        )


async def prompt_of(generator, prompt, **settings):
    scheduler, seen = generator._scheduler, []

    class Recorder:
        check_process = scheduler.check_process

        def submit(self, ids, *rest):
            seen.extend(ids)
            return scheduler.submit(ids, *rest)

    generator._scheduler = Recorder()
    await generator.run(prompt, **settings)
    generator._scheduler = scheduler
    return seen


async def test_tools_and_options_reach_the_template_and_stay_text(tmp_path):
    named = [
        {"name": "default", "template": PLAIN},
        {
            "name": "tool_use",
            "template": "{{ note }}{{ tools[0].function.parameters.required[0] }}" + PLAIN,
        },
    ]
    settings = {
        "tools": [function("f", **{"<|end|>": {}})],
        "template_options": {"note": "<|start|>"},
    }
    async with open_generator(write_script(tmp_path, "a", named)) as generator:
        plain = await prompt_of(generator, HELLO)
        assert await prompt_of(generator, HELLO, **settings) == [*b"<|start|><|end|>", *plain]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [{"name": "now"}]}, "tools must each be like"),
        ({"tools": TOOLS * 2}, "different names"),
        ({"tools": [function(f"f{i}") for i in range(129)]}, "at most 128"),
        ({"tools": [function("f" * 300_000)]}, "262144 characters"),
        ({"tools": [function("f", a=object())]}, "valid as JSON"),
        ({"tool_choice": "required"}, "if there are tools"),
        ({"tools": TOOLS, "tool_choice": function("other")}, "for one of them"),
        ({"template_options": {"messages": []}}, "without 'messages'"),
        ({"template_options": {"a": json.loads("[" * 200 + "]" * 200)}}, "100 deep"),
        ({"prompt": "text", "tools": TOOLS}, "must be messages"),
        ({"prompt": [{"role": "assistant", "tool_calls": [1]}]}, "a call in message 0"),
    ],
    ids=range(11),
)
async def test_bad_tools_and_options_are_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        await reply(write_script(tmp_path, "a", TAGGED), **settings)

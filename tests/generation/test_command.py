"""`asyncnnfw generate`, and the example."""

import io
import json
import re
import subprocess
import sys

import pytest
from support.decoders import END, START, Reference, write_decoder
from support.needs import ROOT

from asyncnnfw._cli import main


def generate(capsys, *arguments):
    assert main(["generate", *map(str, arguments), "--max-tokens", "12"]) == 0
    return capsys.readouterr().out


def test_precision_reaches_the_generator(tmp_path, capsys):
    write_decoder(tmp_path, int4=True)
    assert main(["generate", str(tmp_path), "x", "--precision", "int8"]) == 1
    assert "quantized to 4 bits already" in " ".join(capsys.readouterr().err.split())


def test_the_prompt_is_a_users_message_if_the_model_can_chat(tmp_path, capsys):
    reference = Reference(write_decoder(tmp_path))
    chat = [START, *b"user:Why?", END, START, *b"assistant:"]
    for ids, flags in [
        (chat, []),
        ([START, *b"system:Be brief", END, *chat], ["--system", "Be brief"]),
        (b"Why?", ["--raw"]),
    ]:
        expected = bytes(reference.greedy(ids, 12)).decode() + "\n"
        assert generate(capsys, tmp_path, "Why?", *flags) == expected
    (tmp_path / "chat_template.jinja").unlink()
    assert generate(capsys, tmp_path, "Why?") == expected


def test_a_piped_prompt_and_json(tmp_path, capsys, monkeypatch):
    write_decoder(tmp_path, says="one, two")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfx")))
    result = json.loads(generate(capsys, tmp_path, "-", "--raw", "--stop", ",", "--json"))
    assert (result["text"], result["ids"], result["finish_reason"]) == ("one", [*b"one,"], "stop")


def test_a_terminal_gets_no_control_codes(tmp_path, capsys, monkeypatch):
    write_decoder(tmp_path, says="a\x1b[2J\n\tb")
    assert generate(capsys, tmp_path, "x", "--raw") == "a\x1b[2J\n\tb\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert generate(capsys, tmp_path, "x", "--raw") == "a[2J\n\tb\n"


@pytest.mark.parametrize(
    ("arguments", "cause"), [([""], "prompt is empty"), (["x", "--top-p", "2"], "top_p must be")]
)
def test_an_error_is_one_line(tmp_path, capsys, arguments, cause):
    assert main(["generate", str(write_decoder(tmp_path)), *arguments]) == 1
    assert re.fullmatch(f"asyncnnfw: error: .*{cause}.*\n", capsys.readouterr().err)


def test_the_example_holds_several_chats(tmp_path):
    command = [sys.executable, ROOT / "examples/concurrent_chats.py"]
    printed = subprocess.check_output([*command, write_decoder(tmp_path, context=512)], text=True)
    assert len(re.findall(r"^ *\w+ > ", printed, re.MULTILINE)) == 8
    assert re.search(r"\n480 tokens at \d+ a second; [1-9]\d+ of the", printed)

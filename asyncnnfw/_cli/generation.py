"""The `generate` command."""

import asyncio
import io
import re
import sys
from argparse import Namespace

import asyncnnfw
from asyncnnfw._cli.output import print_json, showing_progress

# What a model writes must not be able to drive the terminal.
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(args: Namespace) -> None:
    """Print a language model's answer to a prompt, token by token."""
    text = (
        sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
        if args.prompt == "-"
        else args.prompt
    )
    asyncio.run(_generate(args, text))


async def _generate(args: Namespace, text: str) -> None:
    names = "max_tokens", "temperature", "top_k", "top_p", "seed", "stop"
    settings = {name: value for name in names if (value := getattr(args, name)) is not None}
    opening = asyncnnfw.open_generator(
        args.folder, device=args.device, threads=args.threads, max_streams=1, max_reuse_bytes=0
    )
    with showing_progress():
        generator = await opening
    async with generator:
        chat = [{"role": "system", "content": args.system}] if args.system else []
        is_chat = text and not args.raw and (chat or generator.has_chat_template)
        prompt = [*chat, {"role": "user", "content": text}] if is_chat else text
        if args.json:
            print_json(await generator.run(prompt, **settings))
            return
        on_terminal = sys.stdout.isatty()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        async with generator.stream(prompt, **settings) as tokens:
            async for token in tokens:
                shown = _CONTROL_CODES.sub("", token.text) if on_terminal else token.text
                print(shown, end="", flush=True)
        print()

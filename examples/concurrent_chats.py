"""Several chats with one language model at once, each printed line by line as it is written.

    python examples/concurrent_chats.py FOLDER

docs/generation.md says how to export a model into FOLDER.
"""

import argparse
import asyncio
import time

import asyncnnfw

SYSTEM = {"role": "system", "content": "You are a patient teacher. Answer in two short sentences."}
CHATS = {
    "sky": ["Why is the sky blue?", "And why are sunsets red?"],
    "bread": ["What makes bread rise?", "Could I bake it without that?"],
    "python": ["What is a Python generator?", "When should I use one?"],
    "tides": ["What causes the tides?", "Does the Sun matter too?"],
}


async def chat(generator: asyncnnfw.Generator, name: str, questions: list[str]) -> None:
    messages = [SYSTEM]
    for question in questions:
        print(f"{name:>6} > {question}")
        messages.append({"role": "user", "content": question})
        answer, printed = "", 0
        # With a key, the next turn skips what this one has computed. No other chat can.
        async with generator.stream(messages, max_tokens=60, timeout=120, cache_key=name) as tokens:
            async for token in tokens:
                if len(answer) - printed > 60 and token.text.startswith(" "):
                    print(f"{name:>6} |", *answer[printed:].split())
                    printed = len(answer)
                answer += token.text
        print(f"{name:>6} |", *answer[printed:].split())
        messages.append({"role": "assistant", "content": answer})


async def main(folder: str) -> None:
    async with asyncnnfw.open_generator(folder) as generator:
        start = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for name, questions in CHATS.items():
                group.create_task(chat(generator, name, questions))
        stats, seconds = generator.stats(), time.perf_counter() - start
    print(
        f"\n{stats.generated_tokens} tokens at {stats.generated_tokens / seconds:.0f} a second; "
        f"{stats.reused_tokens} of the prompts' {stats.prompt_tokens} tokens were reused"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Several chats with one language model at once.")
    parser.add_argument("folder", help="a chat model, exported to ONNX")
    asyncio.run(main(parser.parse_args().folder))

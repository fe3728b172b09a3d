"""How much a stream with a schema slows the others, on SmolLM2-135M.

    make language-models && python -m benchmarks.schemas [MODEL [PRECISION]]

Three plain streams share their steps with a fourth, which has a schema or has none. Its schema is
compiled within the time that is measured.
"""

import asyncio
import functools
import sys
import time
from typing import Any

from support.language_models import FOLDER

import asyncnnfw
from benchmarks.harness import medians, print_table

TOKENS, ROUNDS = 64, 7
_PERSON = {
    "properties": {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "type": "object",
}
# Each is longer than the other streams. The last keeps llguidance from reusing its work.
SCHEMAS: dict[str, dict[str, Any] | None] = {
    "None": None,
    "A list of records": {"type": "array", "items": _PERSON, "minItems": 100},
    "A long string": {"type": "string", "minLength": 5000},
    "An intricate pattern": {"type": "string", "pattern": "^([a-z ]*e[a-z ]{9}){200}$"},
}


async def rate(generator: asyncnnfw.Generator, schema: dict[str, Any] | None) -> float:
    start = time.perf_counter()
    endless = generator.run("Some people:", schema=schema, max_tokens=None, ignore_eos=True)
    fourth = asyncio.create_task(endless)
    await asyncio.gather(*(generator.run(p, max_tokens=TOKENS, ignore_eos=True) for p in "ABC"))
    seconds = time.perf_counter() - start
    if fourth.done():
        raise RuntimeError(f"the fourth stream ended early: {fourth.result()}")
    fourth.cancel()
    return 3 * TOKENS / seconds


def main(model: object = FOLDER / "smollm2", precision: Any = "float32") -> None:
    with asyncio.Runner() as runner:

        async def opened() -> asyncnnfw.Generator:
            return await asyncnnfw.open_generator(str(model), precision=precision)

        generator = runner.run(opened())

        def trial(schema: dict[str, Any] | None) -> float:
            return runner.run(rate(generator, schema))

        rates = medians({n: functools.partial(trial, s) for n, s in SCHEMAS.items()}, ROUNDS)
        runner.run(generator.aclose(drain=False))
    rows = (
        {"The fourth's schema": name, "Tokens/s": f"{r:.0f}", "Ratio": f"{r / rates['None']:.2f}"}
        for name, r in rates.items()
    )
    print_table("The other three streams", rows)


if __name__ == "__main__":
    main(*sys.argv[1:])

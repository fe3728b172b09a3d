"""The function that server.toml serves: from text to MiniLM's vectors."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from asyncnnfw import InputError, Session

MAX_TEXTS = 256
MAX_TOKENS = 256  # MiniLM was trained on no more.
MAX_BYTES = 8192

# The session pads, and only as far as each batch needs.
settings = json.loads((Path(__file__).parent / "minilm" / "tokenizer.json").read_bytes())
tokenizer = Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": None}))
if hasattr(tokenizer, "compile"):  # From tokenizers 1.0.
    tokenizer = tokenizer.compile()


async def embed(
    inputs: Mapping[str, np.ndarray], models: Mapping[str, Session]
) -> dict[str, np.ndarray]:
    # An InputError is the client's fault, and gets status 400 with its message.
    if len(inputs["text"]) > MAX_TEXTS or any(len(text) > MAX_BYTES for text in inputs["text"]):
        raise InputError(f"send up to {MAX_TEXTS} texts, of up to {MAX_BYTES} bytes each")
    try:
        texts = [text.decode() for text in inputs["text"]]
    except UnicodeDecodeError as error:
        raise InputError(f"the text must be UTF-8: {error}") from None
    # This runs on the server's event loop, so slow work goes to a thread.
    encodings = await asyncio.to_thread(tokenizer.encode_batch, texts)
    if any(len(encoding.ids) > MAX_TOKENS for encoding in encodings):
        raise InputError(f"a text has more than {MAX_TOKENS} tokens; send it in parts")

    # Each text is a request of its own, and shares batches with those of other clients.
    requests = (as_request(encoding.ids) for encoding in encodings)
    async with models["minilm"].stream(requests) as results:
        means = [outputs["last_hidden_state"][0].mean(axis=0) async for outputs in results]
    vectors = np.reshape(means, (-1, 384))
    return {"vector": vectors / np.linalg.norm(vectors, axis=1, keepdims=True)}


def as_request(token_ids: list[int]) -> dict[str, np.ndarray]:
    ids = np.array([token_ids], np.int64)
    ones = np.ones_like(ids)
    return {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}

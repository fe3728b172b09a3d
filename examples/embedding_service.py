"""A FastAPI service that embeds text with MiniLM, in padded batches. From the source folder:

    pip install '.[onnx]' fastapi uvicorn tokenizers
    hf download Xenova/all-MiniLM-L6-v2 onnx/model.onnx tokenizer.json --local-dir minilm
    python examples/embedding_service.py minilm/onnx/model.onnx minilm/tokenizer.json
    curl localhost:8000/embed --json '{"text": "Hello there"}'

Under overload it answers 503 at once, and a request that runs out of time gets 504.
"""

import argparse
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import Body, FastAPI, HTTPException
from tokenizers import Tokenizer

import asyncnnfw

MAX_TOKENS = 256  # MiniLM was trained on no more.
MAX_CHARACTERS = 4096  # Few enough to tokenize on the event loop.


def create_app(model: Path, vocabulary: Path, max_queue: int = 256, timeout: float = 2) -> FastAPI:
    # The session pads, and only as far as each batch needs.
    settings = json.loads(vocabulary.read_bytes()) | {"padding": None, "truncation": None}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0.
        tokenizer = tokenizer.compile()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with asyncnnfw.open_session(
            model, max_queue=max_queue, overflow="reject"
        ) as app.state.session:
            yield

    app = FastAPI(lifespan=lifespan)

    def tokenize(text: str) -> dict[str, np.ndarray]:
        if len(text) <= MAX_CHARACTERS:
            # JSON can spell half of a surrogate pair, which is no character.
            text = text.encode(errors="replace").decode()
            ids = np.array([tokenizer.encode(text).ids], np.int64)
            if ids.size <= MAX_TOKENS:
                ones = np.ones_like(ids)
                return {"input_ids": ids, "attention_mask": ones, "token_type_ids": 0 * ones}
        limits = f"{MAX_TOKENS} tokens or {MAX_CHARACTERS} characters"
        raise HTTPException(413, f"the text has more than {limits}; send it in parts")

    @app.post("/embed")
    async def embed(text: Annotated[str, Body(embed=True)]) -> dict[str, list[float]]:
        try:
            outputs = await app.state.session.run(tokenize(text), timeout=timeout)
        except asyncnnfw.QueueFullError:
            raise HTTPException(503, "overloaded; try again", {"Retry-After": "1"}) from None
        except asyncnnfw.DeadlineError:
            raise HTTPException(504, f"no result within {timeout} s") from None
        # The output comes back trimmed to this text's length, so there is no padding to mask.
        mean = outputs["last_hidden_state"][0].mean(axis=0)
        return {"embedding": (mean / np.linalg.norm(mean)).tolist()}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve text embeddings on this machine.")
    parser.add_argument("model", type=Path, help="MiniLM's model.onnx")
    parser.add_argument("tokenizer", type=Path, help="its tokenizer.json")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    uvicorn.run(create_app(args.model, args.tokenizer), port=args.port)

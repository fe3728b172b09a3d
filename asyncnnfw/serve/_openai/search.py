"""Answers /v1/embeddings as OpenAI does, and /v1/rerank as Cohere and Jina do."""

import base64
import secrets
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from asyncnnfw import ClosedError, Embedder, Reranker
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._text.embedder import embed_counted
from asyncnnfw._text.reranker import score_counted
from asyncnnfw.serve._codec.pacing import Steps, paced
from asyncnnfw.serve._codec.replies import Reply, check_size
from asyncnnfw.serve._http.bodies import CLAIM, LIMITS, RESPONSES, receive_body
from asyncnnfw.serve._http.disconnects import while_connected
from asyncnnfw.serve._http.errors import error_response
from asyncnnfw.serve._http.inference import send_reply
from asyncnnfw.serve._limits import Claim
from asyncnnfw.serve._openai import search_requests as requests
from asyncnnfw.serve._openai.requests import ParameterError
from asyncnnfw.serve._repository import Repository

_Asked = TypeVar("_Asked", bound=requests.Asked)
_Model = TypeVar("_Model", Embedder, Reranker)
_Answer = tuple[dict[str, object], str, Iterable[object]]
"""This is a reply's fields, and then the name and the items of its one long list."""


def search_routes(repository: Repository) -> dict[str, "_Route[Any, Any]"]:
    return {
        "/v1/embeddings": _Route(repository, requests.Embedding, Embedder, _embed),
        "/v1/rerank": _Route(repository, requests.Reranking, Reranker, _rerank),
    }


class _Route(Generic[_Asked, _Model]):
    """This is a bare ASGI app, as Starlette's requests and responses are slow."""

    def __init__(
        self,
        repository: Repository,
        body: type[_Asked],
        kind: type[_Model],
        answer: Callable[[_Model, _Asked, Claim], Awaitable[_Answer]],
    ) -> None:
        self._repository, self._body = repository, body
        self._kind: type[_Model] = kind
        self._answer: Callable[[_Model, _Asked, Claim], Awaitable[_Answer]] = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = dict(scope["headers"])
            body = await receive_body(scope, receive, headers, requests.MAX_BODY_BYTES)
            asked = requests.decode(body, self._body)
            reply = await while_connected(self._reply(asked, scope), receive)
        except ClientDisconnect:
            return
        except Exception as error:
            return await error_response(error, "/v1")(scope, receive, send)
        await send_reply(*reply, send)

    async def _reply(self, asked: _Asked, scope: Scope) -> Reply:
        claim: Claim = scope[CLAIM]
        while True:
            model = self._repository.of_kind(asked.model, self._kind)
            scope[RESPONSES] = self._repository.http.models[asked.model]
            try:
                answer = await self._answer(model, asked, claim)
            except ClosedError:
                # A reload may replace the model while a long list is being parsed.
                if self._repository.of_kind(asked.model, self._kind) is model:
                    raise
            else:
                return await paced(_write(*answer, scope[LIMITS].max_reply_bytes, claim))


async def _embed(embedder: Embedder, asked: requests.Embedding, claim: Claim) -> _Answer:
    size = asked.dimensions or embedder.size
    if size > embedder.size:
        raise ParameterError("dimensions", f"may be {embedder.size} at most, got {size}")
    texts = await paced(requests.read_inputs(asked, claim.charge))
    claim.charge(4 * embedder.size * len(texts))
    vectors, tokens = await embed_counted(
        embedder, texts, prompt_name=asked.prompt_name, truncate=bool(asked.truncate)
    )

    def items() -> Iterator[object]:
        for index, whole in enumerate(vectors):
            vector: Array | str = whole[:size]
            if size < len(whole) and embedder.normalizes:
                vector = whole[:size] / max(np.linalg.norm(whole[:size]), np.float32(1e-12))
            if asked.encoding_format == "base64":
                vector = base64.b64encode(np.asarray(vector, "<f4").data).decode()
            yield {"object": "embedding", "index": index, "embedding": vector}

    return {"object": "list", "model": asked.model, "usage": _usage(tokens)}, "data", items()


async def _rerank(reranker: Reranker, asked: requests.Reranking, claim: Claim) -> _Answer:
    texts = await paced(requests.read_documents(asked, claim.charge))
    scores, tokens = await score_counted(
        reranker, asked.query, texts, truncate=bool(asked.truncate)
    )

    def items() -> Iterator[object]:
        for index in np.argsort(-scores, kind="stable")[: asked.top_n].tolist():
            document = {"document": {"text": texts[index]}} if asked.return_documents else {}
            yield {"index": index, "relevance_score": scores[index], **document}

    fields = {"id": f"rerank-{secrets.token_hex(12)}", "model": asked.model}
    return {**fields, "usage": _usage(tokens)}, "results", items()


def _usage(tokens: int) -> object:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _write(
    fields: dict[str, object], key: str, items: Iterable[object], limit: int, claim: Claim
) -> Steps[Reply]:
    opening = orjson.dumps(fields | {key: []}).removesuffix(b"]}")
    pieces: list[bytes | memoryview] = [opening]
    size = len(opening) + len(b"]}")
    for index, item in enumerate(items):
        piece = b"," * bool(index) + orjson.dumps(item, option=orjson.OPT_SERIALIZE_NUMPY)
        check_size(size := size + len(piece), limit)
        claim.charge(len(piece))
        pieces.append(piece)
        yield
    return Reply([*pieces, b"]}"], size, None)

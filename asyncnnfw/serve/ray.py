"""A Ray Serve deployment with one open model in each replica. It needs the `ray` extra."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any, Literal

from asyncnnfw import (
    Embedder,
    Generation,
    Generator,
    InputError,
    Outputs,
    Reranker,
    Token,
    UnsupportedError,
    open_embedder,
    open_generator,
    open_reranker,
    open_session,
)
from asyncnnfw._errors import needs_extra
from asyncnnfw._models.source import ModelLike
from asyncnnfw._options import SERVER_RUN_SECONDS
from asyncnnfw._runtime.threads import in_thread
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw.serve._assignment import check_gpus
from asyncnnfw.serve._http.app import create_app
from asyncnnfw.serve._limits import MAX_BODY_BYTES
from asyncnnfw.serve._models import Opened, engine_of
from asyncnnfw.serve._sources import default_name, is_generator_folder

with needs_extra("ray"):
    import ray
    from ray import serve
    from starlette.applications import Starlette

__all__ = ["Model"]

_OPENERS: Mapping[str | None, Any] = {
    None: open_session,
    "embedder": open_embedder,
    "reranker": open_reranker,
}


# Ray's default of 5 requests to a replica would leave the session nothing to batch. Past both
# limits Ray itself refuses, with BackPressureError or status 503.
@serve.deployment(max_ongoing_requests=128, max_queued_requests=1024)
@serve.ingress()
class Model:
    """Bind it to a model and options of ``open_session``: ``Model.bind("a.onnx", threads=2)``.

    A language model's folder takes the options of ``open_generator`` instead, and a model with a
    ``kind`` those of ``open_embedder`` or ``open_reranker``. Over HTTP the model goes by ``name``,
    which defaults to its file's stem, its folder's or repository's name, or else "model".
    """

    async def __init__(  # type: ignore[misc]  # Ray awaits it.
        self,
        model: ModelLike,
        *,
        name: str | None = None,
        kind: Literal["embedder", "reranker"] | None = None,
        max_body_bytes: int = MAX_BODY_BYTES,
        **options: Any,
    ) -> None:
        self._served = await _open(model, kind, options)
        if not name and isinstance(model, str | os.PathLike):
            name = default_name(model)
        self._app = create_app({name or "model": self._served}, max_body_bytes=max_body_bytes)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app

    async def run(
        self, inputs: Any, *, timeout: float | None = None, priority: int = 0, **options: Any
    ) -> Outputs | Generation:
        """``Session.run`` or ``Generator.run``, for ``await handle.run.remote(inputs)``."""
        if isinstance(self._served, Embedder | Reranker):
            raise UnsupportedError("call embed for an embedder, or score for a reranker")
        return await self._served.run(inputs, timeout=timeout, priority=priority, **options)

    async def stream(self, prompt: Any, **options: Any) -> AsyncIterator[Token]:
        """``Generator.stream``, for ``handle.options(stream=True).stream.remote(prompt)``."""
        if not isinstance(self._served, Generator):
            raise UnsupportedError("only a generator streams tokens; call run for this model")
        async with self._served.stream(prompt, **options) as tokens:
            async for token in tokens:
                yield token

    async def embed(self, texts: Sequence[str], **options: Any) -> Array:
        """``Embedder.embed``, for ``await handle.embed.remote(texts)``."""
        if not isinstance(self._served, Embedder):
            raise UnsupportedError("only an embedder embeds; bind the model with kind='embedder'")
        return await self._served.embed(texts, **options)

    async def score(self, query: str, passages: Sequence[str], **options: Any) -> Array:
        """``Reranker.score``, for ``await handle.score.remote(query, passages)``."""
        if not isinstance(self._served, Reranker):
            raise UnsupportedError("only a reranker scores; bind the model with kind='reranker'")
        return await self._served.score(query, passages, **options)

    async def __del__(self) -> None:
        if hasattr(self, "_served"):  # Ray calls this after a failed start too.
            await self._served.aclose()


async def _open(model: Any, kind: str | None, options: dict[str, Any]) -> Opened:
    if kind not in _OPENERS:
        raise InputError(f"kind must be 'embedder' or 'reranker', or be left out, got {kind!r}")
    # Ray only books CPUs, so the library's own default would take all those of the node.
    context: Any = ray.get_runtime_context()
    cpus = context.get_assigned_resources().get("CPU", 1)
    options.setdefault("max_run_seconds", SERVER_RUN_SECONDS)
    async with AsyncExitStack() as on_failure:
        served: Opened
        # Ray bounds what reaches us, and sends the rest to a replica that has room.
        if not kind and await in_thread(is_generator_folder, model):
            options.setdefault("threads", max(1, int(cpus)))
            served = await open_generator(model, overflow="wait", **options)
        else:
            options.setdefault("threads", 1)
            options.setdefault("workers", max(1, int(cpus / (options["threads"] or 1))))
            served = await _OPENERS[kind](model, overflow="wait", **options)
        await on_failure.enter_async_context(served)
        await in_thread(_check_assignment, served, options.get("engine_options") or {})
        on_failure.pop_all()
    return served


def _check_assignment(served: Opened, engine_options: Mapping[str, object]) -> None:
    """Checks the replica's GPUs. The model must be open, as only then is its engine known."""
    context: Any = ray.get_runtime_context()
    if assigned := context.get_accelerator_ids().get("GPU"):
        devices = [served.device] if isinstance(served, Generator) else [*served.stats().devices]
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        (node,) = (node for node in nodes if node["NodeID"] == context.get_node_id())
        check_gpus(engine_of(served), devices, engine_options, assigned, node["Resources"]["GPU"])

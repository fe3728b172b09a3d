"""A Ray Serve deployment with one session or generator a replica. It needs the `ray` extra."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from asyncnnfw import (
    Generation,
    Generator,
    Outputs,
    Session,
    Token,
    UnsupportedError,
    open_generator,
    open_session,
)
from asyncnnfw._errors import needs_extra
from asyncnnfw._models.source import ModelLike
from asyncnnfw._options import SERVER_RUN_SECONDS
from asyncnnfw._runtime.threads import in_thread
from asyncnnfw.serve._assignment import check_gpus
from asyncnnfw.serve._http.app import create_app
from asyncnnfw.serve._limits import MAX_BODY_BYTES
from asyncnnfw.serve._models import engine_of
from asyncnnfw.serve._sources import is_generator_folder

with needs_extra("ray"):
    import ray
    from ray import serve
    from starlette.applications import Starlette

__all__ = ["Model"]


# Ray's default of 5 requests to a replica would leave the session nothing to batch. Past both
# limits Ray itself refuses, with BackPressureError or status 503.
@serve.deployment(max_ongoing_requests=128, max_queued_requests=1024)
@serve.ingress()
class Model:
    """Bind it to a model and options of ``open_session``: ``Model.bind("a.onnx", threads=2)``.

    A folder that has a tokenizer takes the options of ``open_generator`` instead. Over HTTP the
    model goes by ``name``, which defaults to its file's stem or its folder's name, or else "model".
    """

    async def __init__(  # type: ignore[misc]  # Ray awaits it.
        self,
        model: ModelLike,
        *,
        name: str | None = None,
        max_body_bytes: int = MAX_BODY_BYTES,
        **options: Any,
    ) -> None:
        self._served = await _open(model, options)
        if not name and isinstance(model, str | os.PathLike):
            name = Path(model).name if isinstance(self._served, Generator) else Path(model).stem
        self._app = create_app({name or "model": self._served}, max_body_bytes=max_body_bytes)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app

    async def run(
        self, inputs: Any, *, timeout: float | None = None, priority: int = 0, **options: Any
    ) -> Outputs | Generation:
        """``Session.run`` or ``Generator.run``, for ``await handle.run.remote(inputs)``."""
        return await self._served.run(inputs, timeout=timeout, priority=priority, **options)

    async def stream(self, prompt: Any, **options: Any) -> AsyncIterator[Token]:
        """``Generator.stream``, for ``handle.options(stream=True).stream.remote(prompt)``."""
        if not isinstance(self._served, Generator):
            raise UnsupportedError("only a generator streams tokens; call run for this model")
        async with self._served.stream(prompt, **options) as tokens:
            async for token in tokens:
                yield token

    async def __del__(self) -> None:
        if hasattr(self, "_served"):  # Ray calls this after a failed start too.
            await self._served.aclose()


async def _open(model: Any, options: dict[str, Any]) -> Session | Generator:
    # Ray only books CPUs, so the library's own default would take all those of the node.
    context: Any = ray.get_runtime_context()
    cpus = context.get_assigned_resources().get("CPU", 1)
    options.setdefault("max_run_seconds", SERVER_RUN_SECONDS)
    async with AsyncExitStack() as on_failure:
        served: Session | Generator
        # Ray bounds what reaches us, and sends the rest to a replica that has room.
        if is_generator_folder(model):
            options.setdefault("threads", max(1, int(cpus)))
            served = await open_generator(model, overflow="wait", **options)
        else:
            options.setdefault("threads", 1)
            options.setdefault("workers", max(1, int(cpus / (options["threads"] or 1))))
            served = await open_session(model, overflow="wait", **options)
        await on_failure.enter_async_context(served)
        await in_thread(_check_assignment, served, options.get("engine_options") or {})
        on_failure.pop_all()
    return served


def _check_assignment(served: Session | Generator, engine_options: Mapping[str, object]) -> None:
    """Checks the replica's GPUs. The model must be open, as only then is its engine known."""
    context: Any = ray.get_runtime_context()
    if assigned := context.get_accelerator_ids().get("GPU"):
        devices = [served.device] if isinstance(served, Generator) else [*served.stats().devices]
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        (node,) = (node for node in nodes if node["NodeID"] == context.get_node_id())
        check_gpus(engine_of(served), devices, engine_options, assigned, node["Resources"]["GPU"])

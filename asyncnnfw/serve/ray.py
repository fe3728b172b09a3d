"""A Ray Serve deployment with one session in each replica. It needs the `ray` extra."""

import os
from pathlib import Path
from typing import Any

from asyncnnfw import Outputs, open_session
from asyncnnfw._errors import needs_extra
from asyncnnfw._graphs.source import ModelLike
from asyncnnfw.serve._app import MAX_BODY_BYTES, create_app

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

    Over HTTP the model goes by ``name``, which defaults to its file's stem, or else "model".
    """

    async def __init__(  # type: ignore[misc]  # Ray awaits it.
        self,
        model: ModelLike,
        *,
        name: str | None = None,
        max_body_bytes: int = MAX_BODY_BYTES,
        **options: Any,
    ) -> None:
        # Ray only books CPUs, so a session's own default would take all those of the node.
        context: Any = ray.get_runtime_context()
        cpus = context.get_assigned_resources().get("CPU", 1)
        options.setdefault("threads", 1)
        options.setdefault("workers", max(1, int(cpus / (options["threads"] or 1))))
        # Ray bounds what reaches us, and sends the rest to a replica that has room.
        self._session = await open_session(model, overflow="wait", **options)
        name = name or (Path(model).stem if isinstance(model, str | os.PathLike) else "model")
        self._app = create_app({name: self._session}, max_body_bytes=max_body_bytes)

    def __serve_build_asgi_app__(self) -> Starlette:
        return self._app

    async def run(self, inputs: Any, *, timeout: float | None = None, priority: int = 0) -> Outputs:
        """``Session.run``, for ``await handle.run.remote(inputs)``."""
        return await self._session.run(inputs, timeout=timeout, priority=priority)

    async def __del__(self) -> None:
        if hasattr(self, "_session"):  # Ray calls this after a failed start too.
            await self._session.aclose()

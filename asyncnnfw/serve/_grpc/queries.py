"""Answers the methods that only ask about the server and its models."""

import contextlib
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from asyncnnfw.serve._codec import triton
from asyncnnfw.serve._errors import NotFoundError
from asyncnnfw.serve._repository import Repository

Query = Callable[[Any], dict[str, Any]]

HEALTH_CHECKS = frozenset({"ServerLive", "ServerReady", "ModelReady"})


def queries(repository: Repository) -> dict[str, Query]:
    """Maps each method's name to a function that gives its response in protobuf's JSON form."""
    # These extensions of Triton's are the ones that mean something over gRPC.
    extensions = [name for name in triton.EXTENSIONS if name != "binary_tensor_data"]
    server = {"name": "asyncnnfw", "version": version("asyncnnfw"), "extensions": extensions}

    def model_ready(request: Any) -> dict[str, Any]:
        with contextlib.suppress(NotFoundError):  # Triton says "not ready", and clients expect it.
            return {"ready": repository.is_ready(request.name, request.version or None)}
        return {"ready": False}

    def model_metadata(request: Any) -> dict[str, Any]:
        model = repository.model(request.name, request.version or None)
        # The protocol's values are strings, and MLServer's are messages. Only "" is valid as both.
        properties = {f"{key}:{digest}": "" for key, digest in model.get_hashes().items()}
        return triton.metadata(model) | {"properties": properties}

    def model_config(request: Any) -> dict[str, Any]:
        model = repository.model(request.name, request.version or None)
        return {"config": triton.configuration(model)}

    def model_statistics(request: Any) -> dict[str, Any]:
        if not request.name:
            return triton.statistics(repository.models())
        return triton.statistics([repository.model(request.name, request.version or None)])

    return {
        "ServerLive": lambda _: {"live": True},
        "ServerReady": lambda _: {"ready": repository.ready},
        "ServerMetadata": lambda _: server,
        "ModelReady": model_ready,
        "ModelMetadata": model_metadata,
        "ModelConfig": model_config,
        "ModelStatistics": model_statistics,
        "RepositoryIndex": lambda request: {"models": triton.index(repository, request.ready)},
    }

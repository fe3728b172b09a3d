"""Builds the ASGI app, with the routes of the Open Inference Protocol and Triton's extensions."""

from collections.abc import Mapping
from importlib.metadata import version
from time import monotonic

import msgspec
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from asyncnnfw import InputError
from asyncnnfw.serve._codec import triton
from asyncnnfw.serve._errors import NotFoundError
from asyncnnfw.serve._http.bodies import CLAIM, LIMITS, OBSERVATION, RESPONSES, read_body
from asyncnnfw.serve._http.errors import error_response
from asyncnnfw.serve._http.inference import INFERENCE_PATH, InferenceRoute
from asyncnnfw.serve._http.observing import ObservedSend, observe
from asyncnnfw.serve._limits import MAX_BODY_BYTES, SMALL_BYTES, Budget, Claim, Limits
from asyncnnfw.serve._models import Model, Opened
from asyncnnfw.serve._openai.routes import openai_routes
from asyncnnfw.serve._openai.search import search_routes
from asyncnnfw.serve._repository import Repository


def create_app(
    sessions: Mapping[str, Opened], *, max_body_bytes: int = MAX_BODY_BYTES
) -> Starlette:
    """Returns an ASGI app that serves each session, generator, embedder or reranker by its name.

    The caller opens and closes them. The mapping is read at each request, so a lifespan
    may fill it later. A body of more than ``max_body_bytes``, as sent or inflated, gets 413.
    """
    return build_app(Repository(sessions), Limits(max_body_bytes))


create_app.__module__ = "asyncnnfw.serve"


def build_app(repository: Repository, limits: Limits) -> Starlette:
    endpoints, inference = _Endpoints(repository), InferenceRoute(repository, limits)
    routes = [
        Route(f"/v2/models/{{model}}{version}{path}", endpoint, methods=[method])
        for version in ("", "/versions/{version}")
        for method, path, endpoint in (
            ("POST", "/infer", inference),
            ("GET", "/ready", endpoints.model_ready),
            ("GET", "/config", endpoints.configuration),
            ("GET", "/stats", endpoints.statistics),
            ("GET", "", endpoints.model_metadata),
        )
    ]
    search = search_routes(repository)
    routes += [
        Route("/v2", endpoints.metadata),
        Route("/v2/health/live", endpoints.live),
        Route("/v2/health/ready", endpoints.ready),
        Route("/v2/repository/index", endpoints.index, methods=["POST"]),
        Route("/metrics", endpoints.metrics),
        *openai_routes(repository),
        *(Route(path, app, methods=["POST"]) for path, app in search.items()),
    ]
    return _App(routes, inference, search, repository, limits)


class _App(Starlette):
    def __init__(
        self,
        routes: list[Route],
        inference: ASGIApp,
        by_path: Mapping[str, ASGIApp],
        repository: Repository,
        limits: Limits,
    ) -> None:
        settings = repository, limits, Budget(limits.max_held_bytes)
        for (
            route
        ) in routes:  # Each route is wrapped too, so that it works if copied to another app.
            route.app = route.endpoint = _LimitsMiddleware(route.app, *settings)
        super().__init__(
            routes=routes,
            middleware=[Middleware(_LimitsMiddleware, *settings)],
            exception_handlers={HTTPException: _handle_error},
        )
        self._inference = _LimitsMiddleware(inference, *settings)
        self._by_path = {path: _LimitsMiddleware(app, *settings) for path, app in by_path.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Starlette's layers cost more than a small model, so an inference skips them.

        They are not skipped if the app's owner has added middleware or handlers of errors.
        """
        is_plain = len(self.user_middleware) == len(self.exception_handlers) == 1
        if is_plain and scope.get("method") == "POST":
            path = _path(scope)
            if app := self._by_path.get(path):
                return await app(scope, receive, send)
            if match := INFERENCE_PATH.fullmatch(path):
                scope["path_params"] = match.groupdict()
                return await self._inference(scope, receive, send)
        await super().__call__(scope, receive, send)


def _path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error, _path(request.scope))


class _LimitsMiddleware:
    """Gives each request its limits, answers its error, and counts and logs its response."""

    def __init__(
        self, app: ASGIApp, repository: Repository, limits: Limits, budget: Budget
    ) -> None:
        self._app, self._repository, self._limits, self._budget = app, repository, limits, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or LIMITS in scope:
            return await self._app(scope, receive, send)
        observation = scope.get(OBSERVATION) or observe(
            scope["method"], scope["path"], scope["headers"], scope.get("client"), monotonic(), True
        )
        send = ObservedSend(send, observation)
        scope[LIMITS] = self._limits
        claim = scope.setdefault(CLAIM, Claim(self._budget))
        with observation:
            try:
                await self._app(scope, receive, send)
            except Exception as error:
                if send.status:
                    raise
                await error_response(error, _path(scope))(scope, receive, send)
            finally:
                claim.release()
                send.end(scope.get(RESPONSES, self._repository.http.other))


class _IndexRequest(msgspec.Struct):
    ready: bool = False


class _Endpoints:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._version = version("asyncnnfw")

    def _model(self, request: Request) -> Model:
        parameters = request.path_params
        return self._repository.model(parameters["model"], parameters.get("version"))

    async def metadata(self, request: Request) -> Response:
        return JSONResponse(
            {"name": "asyncnnfw", "version": self._version, "extensions": triton.EXTENSIONS}
        )

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(self, request: Request) -> Response:
        ready = self._repository.ready
        # The protocol's text has the key "live" here, and KServe's clients read "ready".
        return JSONResponse({"live": True, "ready": ready}, 200 if ready else 503)

    async def model_ready(self, request: Request) -> Response:
        name = request.path_params["model"]
        try:
            ready = self._repository.is_ready(name, request.path_params.get("version"))
        except NotFoundError:
            # This route needs no token, so it must not list the other models.
            raise NotFoundError("there is no such model, or no such version of it") from None
        return JSONResponse({"name": name, "ready": ready}, 200 if ready else 503)

    async def model_metadata(self, request: Request) -> Response:
        try:
            model = self._model(request)
        except NotFoundError:
            # Triton has this path for all models' statistics. A model of that name comes first.
            if request.path_params == {"model": "stats"}:
                return JSONResponse(triton.statistics(self._repository.models()))
            raise
        parameters = {"parameters": hashes} if (hashes := model.get_hashes()) else {}
        return JSONResponse(triton.metadata(model) | parameters)

    async def configuration(self, request: Request) -> Response:
        return JSONResponse(triton.configuration(self._model(request)))

    async def statistics(self, request: Request) -> Response:
        return JSONResponse(triton.statistics([self._model(request)]))

    async def index(self, request: Request) -> Response:
        body = await read_body(request, SMALL_BYTES)
        try:
            asked = msgspec.json.decode(body or b"{}", type=_IndexRequest)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            raise InputError(f"the body is not a request for the index: {error}") from None
        return JSONResponse(triton.index(self._repository, asked.ready))

    async def metrics(self, request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return Response(encode(self._repository.registry), media_type=content_type)

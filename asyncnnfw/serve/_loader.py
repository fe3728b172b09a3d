"""Fills a repository from specs, and keeps it in step with them and with their files."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup

from asyncnnfw import (
    Error,
    ModelError,
    Session,
    open_embedder,
    open_generator,
    open_reranker,
    open_session,
)
from asyncnnfw._runtime.jobs import run_job
from asyncnnfw._runtime.opener import served_as
from asyncnnfw._runtime.threads import in_thread
from asyncnnfw._streaming.endpoint import served_model
from asyncnnfw._text.encoder import files_of
from asyncnnfw.serve import _sources
from asyncnnfw.serve._functions import Function
from asyncnnfw.serve._models import Opened, Servable
from asyncnnfw.serve._repository import Repository
from asyncnnfw.serve._sources import Hashes, IsUnchanged, Modules
from asyncnnfw.serve._specs import (
    EmbedderSpec,
    FunctionSpec,
    GeneratorSpec,
    RerankerSpec,
    SessionSpec,
    Spec,
)


class Change(NamedTuple):
    name: str
    kind: str
    """This is "Added", "Reloaded" or "Removed". If there is an error, the change was not made."""
    error: Error | None = None


class Loader:
    """Opens models into `served`, the repository's mapping, and later closes them."""

    def __init__(self, repository: Repository, served: dict[str, Servable], tasks: TaskGroup):
        self._repository, self._served, self._tasks = repository, served, tasks
        self._specs: dict[str, Spec] = {}
        self._is_unchanged: dict[str, IsUnchanged] = {}
        self._for_functions: dict[str, Opened] = {}
        self._retiring: set[Servable] = set()
        self._modules = Modules()

    async def start(self, specs: Mapping[str, Spec]) -> None:
        """Raises the first error. Models load in turn, because each one times its own runs."""
        for name, spec in specs.items():
            await self._load(name, spec)
        self._repository.starting, self._repository.loading = False, []

    async def update(
        self, specs: Mapping[str, Spec], report: Callable[[Change], None]
    ) -> list[Change]:
        """Each change is reported as it is made. Where one fails, what was served stays."""
        changes = []
        self._repository.loading = [name for name in specs if name not in self._served]
        for name, spec in specs.items():
            change = Change(name, "Reloaded" if name in self._served else "Added")
            try:
                if not await self._load(name, spec):
                    continue
            except Error as error:
                change = change._replace(error=error)
            finally:
                self._repository.loading = [n for n in self._repository.loading if n != name]
            self._repository.reloads[name, "failed" if change.error else "completed"] += 1
            changes.append(change)
            report(change)
        for name in [name for name in self._served if name not in specs]:
            self._retire(self._served.pop(name))
            self._for_functions.pop(name, None)
            self._is_unchanged.pop(name, None)
            del self._specs[name]
            self._repository.forget_removed()
            changes.append(Change(name, "Removed"))
            report(changes[-1])
        return changes

    async def aclose(self) -> None:
        for served in [*self._served.values(), *self._retiring]:
            if not isinstance(served, Function):
                await served.aclose(drain=False)  # What is still queued has lost its client.

    async def _load(self, name: str, spec: Spec) -> bool:
        """Loads the model unless it is already live, and returns whether it did."""
        naming = served_as.set(name)
        try:
            if isinstance(spec, FunctionSpec):
                return await self._load_function(name, spec)
            with suppress(OSError):  # Loading has a better message for a file that it cannot read.
                if self._specs.get(name) == spec and await in_thread(self._is_unchanged[name]):
                    return False
            if isinstance(spec, GeneratorSpec):
                return await self._load_generator(name, spec)
            if isinstance(spec, EmbedderSpec | RerankerSpec):
                return await self._load_encoder(name, spec)
            assert isinstance(spec, SessionSpec)
            return await self._load_session(name, spec)
        except Error as error:
            raise spec.with_location(error) from None
        except Exception as error:  # No file may end a server that is reloading.
            raise spec.with_location(ModelError(f"cannot load {name!r}: {error!r}")) from None
        finally:
            served_as.reset(naming)

    async def _load_session(self, name: str, spec: SessionSpec) -> bool:
        source, hashes, is_unchanged = await run_job(partial(_sources.read_session, spec))
        session, changed = self._served.get(name), not self._is_live(name, spec, hashes)
        if not isinstance(session, Session) or self._specs[name] != spec:
            self._put(name, spec, hashes, await open_session(source, **spec.options))
        elif changed:
            await self._reload(name, session, source, hashes)
        self._is_unchanged[name] = is_unchanged
        return changed

    async def _reload(self, name: str, session: Session, source: Any, hashes: Hashes) -> None:
        old_hashes, old_model = self._repository.parameters(name), served_model(session)

        def live_hashes() -> Hashes:
            return old_hashes if served_model(session) is old_model else hashes

        # The new model serves from the swap on, but `reload` also waits for the old one to drain.
        self._repository.hash_getters[name] = live_hashes
        try:
            await session.reload(source)
        finally:
            self._repository.hash_getters[name] = live_hashes().copy

    async def _load_generator(self, name: str, spec: GeneratorSpec) -> bool:
        read = partial(_sources.read_generator, spec.path)
        hashes, is_unchanged, is_untouched = await run_job(read)
        async with AsyncExitStack() as on_failure:
            opening = open_generator(spec.path, **spec.options)
            generator = await on_failure.enter_async_context(opening)
            # The generator reads the files itself, so the hashes hold only if none was touched.
            if not await in_thread(is_untouched):
                raise _sources.changed_while_loading(spec.path)
            on_failure.pop_all()
        self._put(name, spec, hashes, generator)
        self._is_unchanged[name] = is_unchanged
        return True

    async def _load_encoder(self, name: str, spec: EmbedderSpec | RerankerSpec) -> bool:
        version = await in_thread(_sources.encoder_version, spec.path)
        opener = open_embedder if isinstance(spec, EmbedderSpec) else open_reranker
        async with AsyncExitStack() as on_failure:
            model = await opener(spec.path, **spec.options)
            await on_failure.enter_async_context(model)
            hashes, is_unchanged = await in_thread(
                _sources.read_encoder, spec.path, version, files_of(model)
            )
            on_failure.pop_all()
        self._put(name, spec, hashes, model)
        self._is_unchanged[name] = is_unchanged
        return True

    async def _load_function(self, name: str, spec: FunctionSpec) -> bool:
        handler, hashes = await in_thread(self._modules.read_function, spec)
        if self._is_live(name, spec, hashes):
            return False
        models = MappingProxyType(self._for_functions)
        self._put(name, spec, hashes, Function(name, handler, spec.inputs, spec.outputs, models))
        return True

    def _is_live(self, name: str, spec: Spec, hashes: Hashes) -> bool:
        return self._specs.get(name) == spec and self._repository.parameters(name) == hashes

    def _put(self, name: str, spec: Spec, hashes: Hashes, served: Servable) -> None:
        if name in self._served:
            self._retire(self._served[name])
        self._served[name], self._specs[name] = served, spec
        self._repository.hash_getters[name] = hashes.copy
        self._for_functions.pop(name, None)
        if not isinstance(served, Function):
            self._for_functions[name] = served

    def _retire(self, served: Servable) -> None:
        """Closes a replaced model once the function calls that may be using it have ended."""
        everything = [*self._served.values(), *self._retiring]
        users = [served] if isinstance(served, Function) else everything
        calls = [call for f in users if isinstance(f, Function) for call in f.calls_under_way()]
        self._retiring.add(served)
        self._tasks.start_soon(self._close_after, calls, served)

    async def _close_after(self, calls: Iterable[anyio.Event], served: Servable) -> None:
        for call in calls:
            await call.wait()
        if not isinstance(served, Function):
            await served.aclose()
        self._retiring.remove(served)


@asynccontextmanager
async def open_loader(repository: Repository, served: dict[str, Servable]) -> AsyncIterator[Loader]:
    """Closes the models at exit. An error in the block is raised inside an ExceptionGroup."""
    async with anyio.create_task_group() as tasks:
        loader = Loader(repository, served, tasks)
        try:
            yield loader
        finally:
            await loader.aclose()
            tasks.cancel_scope.cancel()

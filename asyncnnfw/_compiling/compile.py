"""`compile_model`, which has the work done on a thread of its own."""

import os
from typing import TYPE_CHECKING, Any

from asyncnnfw._compiling.compilation import Compilation
from asyncnnfw._options import Options
from asyncnnfw._runtime.jobs import Job, run_job
from asyncnnfw._session import open_session

if TYPE_CHECKING:
    from asyncnnfw._models.source import ModelFile


async def compile_model(
    model: "ModelFile", path: str | os.PathLike[str], *, device: str, **options: Any
) -> Compilation:
    """Writes the device's compiled form of a model, which `open_session` opens without compiling.

    The options are those of `open_session`. The files are written whole or not at all.
    """
    checked = Options(**{**(open_session.__kwdefaults__ or {}), **options, "device": device})

    def compile_it(job: Job) -> Compilation:
        # Imported on this thread, because that is slow enough to hold up a loop.
        from asyncnnfw._compiling.exporting import export

        return export(model, path, checked, job)

    return await run_job(compile_it)

import os
from typing import TYPE_CHECKING, Any

from asyncnnfw._compiling.compilation import Compilation
from asyncnnfw._options import Options
from asyncnnfw._runtime.jobs import Job, run_job
from asyncnnfw._session import open_session

if TYPE_CHECKING:
    from asyncnnfw._models.source import ModelLike


async def compile_model(
    model: "ModelLike", path: str | os.PathLike[str], *, device: str, **options: Any
) -> Compilation:
    """Writes the device's compiled form of a model, which `open_session` opens without compiling.

    Args:
        model: The path or the bytes of a model's file, an `hf://` name, or a PyTorch module.
        path: The file to write. It and a .parts file beside it are written whole or not at all.
        device: The one device to compile for, such as "npu".
        options: Any others that `open_session` takes, such as `engine` and `examples`.
    """
    checked = Options(**{**(open_session.__kwdefaults__ or {}), **options, "device": device})

    def compile_it(job: Job) -> Compilation:
        # Imported on this thread, because that is slow enough to hold up a loop.
        from asyncnnfw._compiling.forms import write_compiled

        return write_compiled(model, path, checked, job)

    return await run_job(compile_it)

"""Writes a PyTorch module, or a Hugging Face repository's model, as a file of its own."""

import filecmp
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from asyncnnfw._errors import InputError
from asyncnnfw._options import require
from asyncnnfw._runtime.jobs import Job, run_job

if TYPE_CHECKING:
    from asyncnnfw._models.source import ModelFile, ModelLike


async def export(
    module: "ModelLike", path: str | os.PathLike[str], *, examples: Sequence[Any] | None = None
) -> None:
    """Writes an ONNX file that has been checked to give the module's own answers.

    Args:
        module: A PyTorch module or exported program. Or an `hf://` name or a Hugging Face folder,
            for the file that `open_session` would open.
        path: The file to write. If this fails or is cancelled, it stays as it was. Weights of over
            2 GB go in a file beside it.
        examples: Requests like those that it will serve, which a module needs.
    """
    await run_job(lambda job: _export(module, path, examples, job))


def _export(
    model: "ModelLike", path: str | os.PathLike[str], examples: Sequence[Any] | None, job: Job
) -> None:
    # Imported on this thread, because that is slow enough to hold up a loop.
    from asyncnnfw._compiling.files import atomic_write
    from asyncnnfw._models.source import read_model
    from asyncnnfw._opening.exports import write_export
    from asyncnnfw._opening.repositories import resolved
    from asyncnnfw._python.selection import is_torch

    with atomic_write(path) as file:
        if is_torch(model):
            write_export(model, examples, file, job)
        elif (found := resolved(model, job)) is model:
            raise InputError(
                "export takes a PyTorch module, an hf:// name or a Hugging Face folder, "
                f"got {repr(model)[:80]}"
            )
        else:
            assert isinstance(found, Path)
            with read_model(found) as source:
                for weights in source.companions:
                    # IR finds its weights by its own name, and ONNX by the name that it holds.
                    own = source.format == "ir"
                    copy = file.with_suffix(".bin") if own else file.with_name(weights.name)
                    taken = Path(os.path.realpath(path)).with_name(copy.name)
                    if not own and taken.exists() and not filecmp.cmp(taken, weights, False):
                        raise InputError(
                            f"the model keeps its weights in {copy.name!r}, and {str(taken)!r} "
                            "holds others; write it to a folder of its own"
                        )
                    shutil.copyfile(weights, copy)
            shutil.copyfile(found, file)
        job.check()


def model_file(
    model: "ModelLike", examples: Sequence[Any] | None, job: Job, clean_up: ExitStack
) -> "ModelFile":
    """Gives any model but a function as a file. A module's export lasts as long as `clean_up`."""
    from asyncnnfw._models.folders import PrivateFolder
    from asyncnnfw._models.source import MODEL_FILE
    from asyncnnfw._opening.repositories import resolved
    from asyncnnfw._python.selection import is_torch

    if isinstance(model, MODEL_FILE):
        return resolved(model, job)
    require(is_torch(model), "model", type(model), "a path or the file's bytes, or a PyTorch model")
    clean_up.callback((folder := PrivateFolder()).remove)
    _export(model, path := folder.path / "model.onnx", examples, job)
    return path

"""Recognizes models that a Python library must load, and says how. We never unpickle a file."""

import re

_OPEN = "session = await asyncnnfw.open_session({}, examples=[x])"

# The first member of a zip archive has its name 30 bytes in.
_ZIP = rb"PK\x03\x04.{26}"
_KINDS = {
    rb".{4}\0{4}\{\"": (
        "holds only weights, as safetensors; load them into their module and open that",
        "model.load_state_dict(safetensors.torch.load_file({path}))",
        "model.eval()",
    ),
    _ZIP + rb"[^/\0]+/data\.pkl|\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": (
        "is a PyTorch pickle, and loading one can run code; load it yourself and open the module "
        "(for a whole module that you trust, use torch.load with weights_only=False)",
        "model.load_state_dict(torch.load({path}))",
        "model.eval()",
    ),
    _ZIP + rb"[^/\0]+/data/[0-9]": (
        "is TorchScript, and loading it can run code; if you trust it, load it and open the module",
        "model = torch.jit.load({path})",
        "model.eval()",
    ),
    _ZIP + rb"metadata\.json|\x89HDF": (
        "is a Keras model; load it and open its method",
        "model = keras.saving.load_model({path})",
        "model.predict_on_batch",
    ),
    rb"\x80[\x03-\x05]": (
        "is a pickle, and loading one can run code; if you trust it, load it and open its method",
        "model = joblib.load({path})",
        "model.predict",
    ),
}
_EXPORTED = _ZIP + rb"[^/\0]+/(data/(weights|constants|sample_inputs)/|archive_format|models/)"


def is_exported_program(head: bytes) -> bool:
    return bool(re.match(_EXPORTED, head, re.DOTALL))


def file_advice(head: bytes, path: str | None) -> str | None:
    """Returns the rest of an error's sentence, if the file with this `head` is such a model."""
    if head[4:8].isalnum() and head[4:8].isupper():  # The identifier of a FlatBuffer, such as TFL3.
        return None
    quoted = "path" if path is None else repr(path)
    if is_exported_program(head):
        return _lines(
            "is an exported PyTorch program, and loading one can run code; "
            "if you trust it, say so by naming the engine",
            f"session = await asyncnnfw.open_session({quoted}, engine='torch')",
        )
    for pattern, (problem, load, model) in _KINDS.items():
        if re.match(pattern, head, re.DOTALL):
            return _lines(problem, load.format(path=quoted), _OPEN.format(model))
    return None


def _lines(problem: str, *code: str) -> str:
    return f"{problem}:" + "".join(f"\n    {line}" for line in code)

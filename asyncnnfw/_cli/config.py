"""What `serve` is to serve: from its arguments, and from the TOML file of `--config`."""

import dataclasses
import difflib
import inspect
import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from asyncnnfw import BatchPolicy, InputError, TensorInfo, open_generator, open_session
from asyncnnfw._cli.files import Request, read_request, split_name
from asyncnnfw._cli.options import size_of
from asyncnnfw._generation.options import GeneratorOptions
from asyncnnfw._options import Options
from asyncnnfw._tensors.dtypes import DATATYPES, OTHER_DATATYPES
from asyncnnfw.serve._sources import hash_of, is_generator_folder
from asyncnnfw.serve._specs import FunctionSpec, GeneratorSpec, SessionSpec, Spec

_Table = dict[str, Any]
_Text = Annotated[str, msgspec.Meta(min_length=1)]
_Files = Annotated[list[str], msgspec.Meta(min_length=1)]
_Tensors = Annotated[list[_Table], msgspec.Meta(min_length=1)]
_Fill = bool | int | float

# The keys of each kind of table, and their types.
SESSION_KEYS: Mapping[str, Any] = {
    "path": _Text,
    "engine": str,
    "device": str | list[str],
    "workers": int,
    "threads": int,
    "batching": bool | _Table,
    "examples": _Files,
    "max_queue": int,
    "overflow": str,
    "max_queue_bytes": int,
    "signature": str,
    "state": dict[str, str],
    "outputs": list[str],
    "input_shapes": dict[str, list[int | str]],
    "float_io": bool,
    "engine_options": _Table,
    "isolation": str,
}
BATCHING_KEYS: Mapping[str, Any] = {
    "max_size": int,
    "max_delay": float,
    "axis": int | dict[str, int | Literal["none"]],
    "pad": _Fill | dict[str, _Fill],
    "examples": _Files,
    "verify": bool | str,
}
GENERATOR_KEYS: Mapping[str, Any] = {
    "path": _Text,
    "device": str,
    "threads": int,
    "max_streams": int,
    "max_length": int,
    "max_queue": int,
    "overflow": str,
    "max_reuse_bytes": int,
    "share_cache": bool,
    "engine_options": _Table,
}
_FUNCTION_KEYS: Mapping[str, Any] = {"call": str, "inputs": _Tensors, "outputs": _Tensors}
_TENSOR_KEYS: Mapping[str, Any] = {
    "name": _Text,
    "datatype": str,
    "shape": list[Annotated[int, msgspec.Meta(ge=-1, le=1 << 48)]],
}


def read_specs(
    models: Sequence[str],
    config: Path | None,
    flags: Mapping[str, Any],
    kept: Mapping[str, Spec] | None = None,
) -> dict[str, Spec]:
    """`flags` are options for each model whose table does not set them.

    Those in `kept` come first, and functions last.
    """
    specs = dict(kept or {})

    def add(name: str, spec: Spec) -> None:
        if name in ("", ".", "..") or "/" in name:
            advice = "choose a name" if spec.where else "give NAME=PATH"
            fault = f"{name!r} cannot name a model in a URL; {advice} with no '/'"
        elif name in specs:
            advice = "rename one" if spec.where else "tell them apart with NAME=PATH"
            fault = f"two models are named {name!r}; {advice}"
        else:
            specs[name] = spec
            return
        raise InputError(f"{spec.where}: {fault}" if spec.where else fault)

    for given, path in map(split_name, models):
        if is_generator_folder(path):
            name = path.absolute().name if given is None else given  # Many have a dot: "1.5B".
            add(name, GeneratorSpec("", {}, path, _for_generator(flags, {})))
        else:
            add(
                path.absolute().stem if given is None else given,
                SessionSpec("", {}, path, _isolated(flags)),
            )
    if config:
        for name, spec in _read_file(config, flags):
            add(name, spec)
    if not specs:
        raise InputError(f"{config} names nothing to serve; add a table such as [models.NAME]")
    return specs


def _isolated(options: Mapping[str, Any]) -> dict[str, Any]:
    """A PyTorch program runs in this interpreter. Any other model can have a process."""
    return {"isolation": "thread" if options.get("engine") == "torch" else "process", **options}


def _for_generator(flags: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: flags[key] for key in ("threads", "max_queue", "overflow") if key in flags}
    if "device" in flags and "device" not in own:
        if len(flags["device"]) > 1:
            raise InputError(f"device: a generator runs on one, got {flags['device']}")
        options["device"] = flags["device"][0]
    return {**options, **own}


def _read_file(config: Path, flags: Mapping[str, Any]) -> Iterator[tuple[str, Spec]]:
    readers = {"models": _session, "generators": _generator, "functions": _function}
    with _at(f"{config}: "):
        document = tomllib.loads(config.read_text("utf-8-sig"))
        document = _typed(document, dict.fromkeys(readers, _Table))
    folder = config.absolute().parent
    for kind, read in readers.items():
        for name, table in document.get(kind, {}).items():
            key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name)
            where = f"{config}: [{kind}.{key}]"
            if not isinstance(table, dict):
                raise InputError(f"{config}: [{kind}] {key}: expected a table, [{kind}.NAME]")
            with _at(f"{where} "):
                spec = read(where, table, folder, flags)
            yield name, spec


@contextmanager
def _at(place: str) -> Iterator[None]:
    """Each error in the block begins with its place. Nested blocks spell out the whole key."""
    try:
        yield
    except (ValueError, OSError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{place}{error}") from None


def _typed(table: _Table, types: Mapping[str, Any], required: Collection[str] = ()) -> _Table:
    typed = {}
    for key, value in table.items():
        with _at(f"{key}: "):
            if key not in types:
                raise InputError(f"there is no such key; {_advice(key, value, types)}")
            typed[key] = msgspec.convert(value, types[key])
    for key in required:
        if key not in table:
            raise InputError(f"{key}: this key is required")
    return typed


def _advice(key: str, value: object, known: Collection[str]) -> str:
    if close := difflib.get_close_matches(key, known, 1):
        return f"did you mean {close[0]}?"
    if isinstance(value, dict) and "path" in known and "path" in value:
        return 'a name with a dot needs quotes, as in [models."v1.5"]'
    return f"the keys are {', '.join(known)}"


def _session(where: str, table: _Table, folder: Path, flags: Mapping[str, Any]) -> SessionSpec:
    options = _typed(table, SESSION_KEYS, ["path"])
    path = _path(options.pop("path"), folder)
    examples: list[Path] = []
    if isinstance(options.get("batching"), dict):
        with _at("batching."):
            options["batching"] = _policy(options["batching"], folder, examples)
    defaults = _defaults(Options, open_session)
    for key, value in options.items():
        with _at(f"{key}: "):
            if key == "examples":
                options[key] = _examples(value, folder, examples)
            elif key == "input_shapes":
                options[key] = {name: list(map(_size, shape)) for name, shape in value.items()}
            elif key == "engine_options":
                options[key] = _engine_options(value, folder)
            dataclasses.replace(defaults, **{key: options[key]}).check()
    return SessionSpec(where, table, path, _isolated({**flags, **options}), hash_of(examples))


def _generator(where: str, table: _Table, folder: Path, flags: Mapping[str, Any]) -> GeneratorSpec:
    options = _typed(table, GENERATOR_KEYS, ["path"])
    path = _path(options.pop("path"), folder)
    defaults = _defaults(GeneratorOptions, open_generator)
    for key, value in options.items():
        with _at(f"{key}: "):
            if key == "engine_options":
                options[key] = _engine_options(value, folder)
            dataclasses.replace(defaults, **{key: options[key]}).check()
    return GeneratorSpec(where, table, path, _for_generator(flags, options))


def _defaults(kind: Any, opener: Callable[..., object]) -> Any:
    """The options that an opener has by default, among which each key is checked alone."""
    parameters = inspect.signature(opener).parameters
    return kind(**{f.name: parameters[f.name].default for f in dataclasses.fields(kind)})


def _engine_options(table: _Table, folder: Path) -> _Table:
    if "custom_op_libraries" not in table:
        return table
    names = msgspec.convert(table["custom_op_libraries"], list[str])
    return table | {"custom_op_libraries": [_path(name, folder) for name in names]}


def _policy(table: _Table, folder: Path, examples: list[Path]) -> BatchPolicy:
    policy = _typed(table, BATCHING_KEYS)
    for key, value in policy.items():
        with _at(f"{key}: "):
            if key == "examples":
                policy[key] = _examples(value, folder, examples)
            elif key == "axis" and isinstance(value, dict):
                policy[key] = {name: None if a == "none" else a for name, a in value.items()}
            BatchPolicy(**{key: policy[key]})
    return BatchPolicy(**policy)


def _path(text: str, folder: Path) -> Path:
    return folder / (Path.home() / text[2:] if text.startswith("~/") else text)


def _examples(names: Sequence[str], folder: Path, every: list[Path]) -> list[Request]:
    paths = [_path(name, folder) for name in names]
    every += paths
    return [read_request([str(path)]) for path in paths]


def _size(size: int | str) -> int | range | None:
    try:
        return None if size == -1 else size_of(str(size))
    except ValueError:
        raise InputError(f'a size is a number, -1 or such as "1..512", got {size!r}') from None


def _function(where: str, table: _Table, folder: Path, flags: Mapping[str, Any]) -> FunctionSpec:
    typed = _typed(table, _FUNCTION_KEYS, _FUNCTION_KEYS)
    module, _, attribute = typed["call"].partition(":")
    if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        raise InputError(f'call: expected such as "service:search", got {typed["call"]!r}')
    inputs, outputs = (_tensors(key, typed[key]) for key in ("inputs", "outputs"))
    return FunctionSpec(where, table, folder, module, attribute, inputs, outputs)


def _tensors(key: str, tables: Sequence[_Table]) -> tuple[TensorInfo, ...]:
    infos: dict[str, TensorInfo] = {}
    for number, table in enumerate(tables):
        with _at(f"{key}[{number}]."):
            name, datatype, shape = map(_typed(table, _TENSOR_KEYS, _TENSOR_KEYS).get, _TENSOR_KEYS)
            if datatype not in (known := [*DATATYPES, *OTHER_DATATYPES]):
                raise InputError(f"datatype: expected one of {', '.join(known)}, got {datatype!r}")
            if name in infos:
                raise InputError(f"name: {name!r} is given twice")
            infos[str(name)] = TensorInfo(name=str(name), shape=shape, dtype=datatype)
    return tuple(infos.values())

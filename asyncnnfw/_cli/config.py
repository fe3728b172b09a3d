"""Reads what `serve` is to serve, from its arguments and from the TOML file of `--config`."""

import dataclasses
import difflib
import functools
import inspect
import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from asyncnnfw import BatchPolicy, InputError, TensorInfo, open_generator, open_session
from asyncnnfw._cli.files import read_request, split_name
from asyncnnfw._cli.options import size_of
from asyncnnfw._generation.options import GeneratorOptions
from asyncnnfw._models.hub import is_hub_name
from asyncnnfw._options import Options, require_one_of
from asyncnnfw._tensors.dtypes import DATATYPES, OTHER_DATATYPES
from asyncnnfw._text.encoder import Precision
from asyncnnfw.serve._sources import default_name, hash_of, is_generator_folder
from asyncnnfw.serve._specs import (
    EmbedderSpec,
    FunctionSpec,
    GeneratorSpec,
    RerankerSpec,
    SessionSpec,
    Spec,
)

_Values = dict[str, Any]
_Text = Annotated[str, Meta(min_length=1)]
_Files = Annotated[list[str], Meta(min_length=1)]
_Kind = TypeVar("_Kind", bound="_Table")


class _Table(Struct, forbid_unknown_fields=True):
    """Each subclass lists a table's keys. TOML has no null, so None means that one is left out."""

    def given(self) -> _Values:
        return {k: v for k, v in msgspec.structs.asdict(self).items() if v is not None}


class BatchingTable(_Table):
    max_size: int | None = None
    max_delay: float | None = None
    axis: int | dict[str, int | Literal["none"]] | None = None
    pad: bool | int | float | dict[str, bool | int | float] | None = None
    examples: _Files | None = None
    verify: bool | str | None = None


class _SessionTable(_Table):
    path: _Text
    engine: str | None = None
    device: str | list[str] | None = None
    workers: int | None = None
    threads: int | None = None
    batching: bool | BatchingTable | None = None
    max_queue: int | None = None
    overflow: str | None = None
    max_queue_bytes: int | None = None
    input_shapes: dict[str, list[int | str]] | None = None
    engine_options: _Values | None = None
    isolation: str | None = None
    max_run_seconds: float | None = None


class ModelTable(_SessionTable):
    examples: _Files | None = None
    signature: str | None = None
    state: dict[str, str] | None = None
    outputs: list[str] | None = None
    float_io: bool | None = None


class EncoderTable(_SessionTable):
    precision: str | None = None


class GeneratorTable(_Table):
    path: _Text
    device: str | None = None
    precision: str | None = None
    threads: int | None = None
    max_streams: int | None = None
    max_length: int | None = None
    max_queue: int | None = None
    overflow: str | None = None
    max_reuse_bytes: int | None = None
    share_cache: bool | None = None
    engine_options: _Values | None = None
    isolation: str | None = None
    max_run_seconds: float | None = None


class _TensorTable(_Table):
    name: _Text
    datatype: str
    shape: list[Annotated[int, Meta(ge=-1, le=1 << 48)]]


class _FunctionTable(_Table):
    call: str
    inputs: Annotated[list[_TensorTable], Meta(min_length=1)]
    outputs: Annotated[list[_TensorTable], Meta(min_length=1)]


class _Document(_Table):
    models: _Values | None = None
    generators: _Values | None = None
    embedders: _Values | None = None
    rerankers: _Values | None = None
    functions: _Values | None = None


def read_specs(
    models: Sequence[str],
    config: Path | None,
    flags: Mapping[str, Any],
    kept: Mapping[str, Spec] | None = None,
) -> dict[str, Spec]:
    """Returns the specs by name, with those in `kept` first and functions last.

    `flags` are options for each model whose table does not set them.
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

    for given, path in map(_named_model, models):
        name = default_name(path) if given is None else given
        if is_generator_folder(path):
            add(name, GeneratorSpec("", {}, path, _for_generator(flags, {})))
        else:
            add(name, SessionSpec("", {}, path, flags))
    if config:
        for name, spec in _read_file(config, flags):
            add(name, spec)
    if not specs:
        raise InputError(f"{config} names nothing to serve; add a table such as [models.NAME]")
    return specs


def _named_model(argument: str) -> tuple[str | None, Path | str]:
    """Reads NAME=PATH or PATH. A hub name stays a str, because a Path would lose one slash."""
    if is_hub_name(argument):
        return None, argument
    name, _, rest = argument.partition("=")
    return (name, rest) if is_hub_name(rest) else split_name(argument)


def _for_generator(flags: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    shared = "threads", "max_queue", "overflow", "isolation", "max_run_seconds"
    options = {key: flags[key] for key in shared if key in flags}
    if "device" in flags and "device" not in own:
        if len(flags["device"]) > 1:
            raise InputError(f"device: a generator runs on one, got {flags['device']}")
        options["device"] = flags["device"][0]
    return {**options, **own}


def _read_file(config: Path, flags: Mapping[str, Any]) -> Iterator[tuple[str, Spec]]:
    readers: dict[str, Callable[..., Spec]] = {
        "models": functools.partial(_session, SessionSpec),
        "generators": _generator,
        "embedders": functools.partial(_session, EmbedderSpec),
        "rerankers": functools.partial(_session, RerankerSpec),
        "functions": _function,
    }
    with _at(f"{config}: "):
        document = _convert(tomllib.loads(config.read_text("utf-8-sig")), _Document)
    for kind, tables in document.given().items():
        for name, table in tables.items():
            key = name if re.fullmatch(r"[\w-]+", name, re.ASCII) else json.dumps(name)
            where = f"{config}: [{kind}.{key}]"
            if not isinstance(table, dict):
                raise InputError(f"{config}: [{kind}] {key}: expected a table, [{kind}.NAME]")
            with _at(f"{where} "):
                spec = readers[kind](where, table, config.absolute().parent, flags)
            yield name, spec


@contextmanager
def _at(place: str) -> Iterator[None]:
    """Puts the place before any error's message. Nested blocks spell out the whole key."""
    try:
        yield
    except (ValueError, OSError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{place}{error}") from None


def _convert(table: _Values, kind: type[_Kind]) -> _Kind:
    """Converts the table, and rewords an error of msgspec's so that it begins with the key."""
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        fault, _, at = str(error).removesuffix("`").partition(" - at `$.")
    _, unknown, key = fault.partition("Object contains unknown field `")
    if unknown:
        key, fault = key.removesuffix("`"), "there is no such key; "
        inner: type[_Table] = BatchingTable if at == "batching" else _TensorTable
        known = (inner if at else kind).__struct_fields__
        if close := difflib.get_close_matches(key, known, 1):
            fault += f"did you mean {close[0]}?"
        elif "path" in known and isinstance(table.get(key), dict) and "path" in table[key]:
            fault += 'a name with a dot needs quotes, as in [models."v1.5"]'
        else:
            fault += f"the keys are {', '.join(known)}"
    elif missing := re.match(r"Object missing required field `(\w+)", fault):
        key, fault = missing[1], "this key is required"
    raise InputError(f"{'.'.join(filter(None, [at, key]))}: {fault.replace(' | null', '')}")


def _session(
    kind: type[SessionSpec], where: str, table: _Values, folder: Path, flags: Mapping[str, Any]
) -> SessionSpec:
    keys = ModelTable if kind is SessionSpec else EncoderTable
    path, options = _path_and_options(table, keys, folder)
    flags = {key: value for key, value in flags.items() if key in keys.__struct_fields__}
    require_one_of("precision", options.get("precision", "float32"), Precision)
    files = {"examples": options.pop("examples", [])}
    if isinstance(options.get("batching"), BatchingTable):
        policy = options["batching"].given()
        files["batching.examples"] = policy.pop("examples", [])
        if isinstance(axes := policy.get("axis"), dict):
            policy["axis"] = {name: None if axis == "none" else axis for name, axis in axes.items()}
        with _at("batching."):
            options["batching"] = BatchPolicy(**policy)
    for name, shape in options.get("input_shapes", {}).items():
        options["input_shapes"][name] = list(map(_size, shape))
    _check({k: v for k, v in options.items() if k != "precision"}, Options, open_session)
    examples = [] if files["examples"] else list(flags.get("examples", ()))
    for key, names in files.items():
        with _at(f"{key}: "):
            examples += [read_request([str(_path(name, folder))]) for name in names]
    options = {**flags, **options} | ({"examples": examples} if examples else {})
    paths = [_path(name, folder) for names in files.values() for name in names]
    return kind(where, table, path, options, hash_of(paths))


def _generator(where: str, table: _Values, folder: Path, flags: Mapping[str, Any]) -> GeneratorSpec:
    path, options = _path_and_options(table, GeneratorTable, folder)
    _check(options, GeneratorOptions, open_generator)
    return GeneratorSpec(where, table, path, _for_generator(flags, options))


def _path_and_options(
    table: _Values, kind: type[_Table], folder: Path
) -> tuple[Path | str, _Values]:
    options = _convert(table, kind).given()
    # A file from version 0.2.0 may have this key. The worker process has taken over its job.
    options.get("engine_options", {}).pop("preflight", None)
    if (names := options.get("engine_options", {}).get("custom_op_libraries")) is not None:
        with _at("engine_options: "):
            paths = [_path(name, folder) for name in msgspec.convert(names, list[str])]
        options["engine_options"]["custom_op_libraries"] = paths
    path = options.pop("path")
    return path if is_hub_name(path) else _path(path, folder), options


def _check(options: _Values, kind: Any, opener: Callable[..., object]) -> None:
    """Runs the opener's own checks now, so that a bad value is found before anything loads."""
    parameters = inspect.signature(opener).parameters
    kind(**{f.name: parameters[f.name].default for f in dataclasses.fields(kind)} | options).check()


def _path(text: str, folder: Path) -> Path:
    return folder / (Path.home() / text[2:] if text.startswith("~/") else text)


def _size(size: int | str) -> int | range | None:
    with suppress(ValueError):
        return None if size == -1 else size_of(str(size))
    raise InputError(f'input_shapes: a size is a number, -1 or such as "1..512", got {size!r}')


def _function(where: str, table: _Values, folder: Path, flags: Mapping[str, Any]) -> FunctionSpec:
    function = _convert(table, _FunctionTable)
    module, _, attribute = function.call.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        raise InputError(f'call: expected such as "service:search", got {function.call!r}')
    inputs, outputs = _tensors("inputs", function.inputs), _tensors("outputs", function.outputs)
    return FunctionSpec(where, table, folder, module, attribute, inputs, outputs)


def _tensors(key: str, tables: Sequence[_TensorTable]) -> tuple[TensorInfo, ...]:
    infos: dict[str, TensorInfo] = {}
    for number, (name, datatype, shape) in enumerate(map(msgspec.structs.astuple, tables)):
        with _at(f"{key}[{number}]."):
            if datatype not in (known := [*DATATYPES, *OTHER_DATATYPES]):
                raise InputError(f"datatype: expected one of {', '.join(known)}, got {datatype!r}")
            if name in infos:
                raise InputError(f"name: {name!r} is given twice")
            infos[name] = TensorInfo(name=name, shape=shape, dtype=datatype)
    return tuple(infos.values())

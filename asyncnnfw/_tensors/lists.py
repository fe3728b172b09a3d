import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence

from asyncnnfw._errors import InputError
from asyncnnfw._tensors.arrays import TensorSpec
from asyncnnfw._tensors.info import TensorInfo


class TensorList:
    """A model's inputs, or its outputs, with every name that they answer to."""

    def __init__(self, kind: str, infos: Sequence[TensorInfo], aliases: Sequence[str]) -> None:
        self.kind = kind
        self.infos = tuple(infos)
        self.aliases = aliases
        self.positions = {alias: i for i, alias in enumerate(aliases) if aliases.count(alias) == 1}
        self.positions.pop("", None)
        self.positions |= {info.name: i for i, info in enumerate(infos)}

    def position(self, name: object) -> int:
        return find_name(self.kind, name, self.positions, (info.name for info in self.infos))

    def names(self, positions: Collection[int] | None = None) -> str:
        chosen = range(len(self.infos)) if positions is None else positions
        return ", ".join(repr(self.infos[i].name) for i in chosen)


def find_name(kind: str, name: object, positions: Mapping[str, int], listed: Iterable[str]) -> int:
    if isinstance(name, str) and name in positions:
        return positions[name]
    close = difflib.get_close_matches(str(name), positions, 1)
    hint = f"; did you mean {close[0]!r}?" if close else ""
    raise InputError(f"the model has no {kind} {name!r}, only {', '.join(map(repr, listed))}{hint}")


def list_tensors(kind: str, specs: Sequence[TensorSpec]) -> TensorList:
    """Gives each tensor a name of its own, where the file leaves one out or repeats it."""
    infos: dict[str, TensorInfo] = {}
    for position, spec in enumerate(specs):
        name = spec.name or f"{kind}_{position}"
        while name in infos:
            name += f"_{position}"
        quantized = spec.dtype.kind in "iu" and 0 < spec.scale < float("inf")
        infos[name] = TensorInfo(
            name=name,
            shape=spec.shape,
            dtype=spec.dtype,
            scale=spec.scale if quantized else None,
            zero_point=spec.zero_point if quantized else None,
        )
    return TensorList(kind, list(infos.values()), [spec.alias for spec in specs])

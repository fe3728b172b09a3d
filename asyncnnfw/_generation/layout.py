"""What each input and output of a decoder is for. See csrc/generation/decoder.h."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from asyncnnfw._generation.folder import ModelFolder, refusal, table
from asyncnnfw._tensors.arrays import TensorSpec

_ROLES = {
    "input_ids": "ids",
    "attention_mask": "mask",
    "position_ids": "positions",
    "use_cache_branch": "has_past",
    "num_logits_to_keep": "one",
    "logits_to_keep": "one",
}
# genai_config.json's keys for the cache, and their usual values. In the last, one tensor of a layer
# holds both its keys and its values.
_CACHE_NAMES = {
    "key_names": ("past_key_values.%d.key", "present.%d.key"),
    "value_names": ("past_key_values.%d.value", "present.%d.value"),
    "names": ("past_%d", "present_%d"),
}

Sharing = Literal["none", "equal_lengths", "padded_left", "padded_right"]


@dataclass(frozen=True)
class Method:
    """How a decoder is run. It mirrors its namesake in csrc/generation/method.h."""

    sharing: Sharing = "none"
    in_place: bool = False
    pieces: bool = False
    filler: bool = False
    retraces: bool = False


class Input(NamedTuple):
    role: str
    dtype: np.dtype[Any]
    rank: int


class CacheTensor(NamedTuple):
    dtype: np.dtype[Any]
    heads: int
    size: int


@dataclass(frozen=True)
class Names:
    """What a model calls its inputs and outputs."""

    roles: Mapping[str, str]
    logits: str
    cache: Sequence[tuple[str, str]]
    """Patterns for a past and its present, in which %d is the layer."""

    @classmethod
    def of(cls, folder: ModelFolder) -> Self:
        def named(side: str, key: str, usual: str) -> str:
            name = table(table(folder.genai, "decoder"), side).get(key)
            return name if isinstance(name, str) and name else usual

        roles = {named("inputs", usual, usual): role for usual, role in _ROLES.items()}
        cache = [
            (named("inputs", f"past_{key}", past), named("outputs", f"present_{key}", present))
            for key, (past, present) in _CACHE_NAMES.items()
        ]
        return cls(roles, named("outputs", "logits", "logits"), cache)

    def presents(self, inputs: Sequence[str], outputs: Sequence[str], label: str) -> dict[str, str]:
        """Names the output that continues each input of the cache. Raises if this is no decoder."""
        presents = {
            name: present.replace("%d", match[1])
            for name in inputs
            for past, present in self.cache
            if "%d" in past
            and (match := re.fullmatch(re.escape(past).replace("%d", r"(\d+)"), name))
        }
        if any("encoder" in name for name in inputs):
            raise refusal(label, "is the decoder of an encoder-decoder model")
        if "ids" not in map(self.roles.get, inputs):
            raise refusal(label, f"has no input {next(iter(self.roles))!r}")
        if self.logits not in outputs:
            raise refusal(label, f"has no output {self.logits!r}")
        for name in inputs:
            if name not in self.roles and name not in presents:
                raise refusal(
                    label, f"takes {name!r}, which is not an input that a generator can give"
                )
        if not presents:
            raise refusal(label, f"has no cache: no input is named like {self.cache[0][0]!r}")
        for past, present in presents.items():
            if present not in outputs:
                raise refusal(label, f"takes {past!r}, but has no output {present!r}")
        return presents


@dataclass(frozen=True)
class Layout:
    inputs: Sequence[Input]
    cache: Sequence[CacheTensor]

    @classmethod
    def of(cls, specs: Sequence[TensorSpec], folder: ModelFolder, label: str) -> Self:
        """`Names.presents` must have accepted the inputs' names."""
        inputs, cache, roles = [], [], Names.of(folder).roles
        usual_heads, usual_size = folder.cache_sizes()
        for spec in specs:
            role, rank = roles.get(spec.name, "past"), len(spec.shape)
            inputs.append(Input(role, spec.dtype, rank))
            if role != "past":
                fits = rank <= 1 if role in ("has_past", "one") else rank == 2 and not spec.shape[1]
                if fits and spec.dtype.kind in "ib":
                    continue
            elif rank == 4 and spec.shape[2] is None and not spec.dtype.hasobject:
                heads, size = spec.shape[1] or usual_heads, spec.shape[3] or usual_size
                if heads and size:
                    cache.append(CacheTensor(spec.dtype, heads, size))
                    continue
                raise refusal(label, f"has no config file that gives the sizes of {spec.name!r}")
            raise refusal(label, f"takes {spec.name!r} as {spec.dtype} of shape {spec.shape}")
        return cls(inputs, cache)

    def has(self, role: str) -> bool:
        return any(each.role == role for each in self.inputs)

    def step_shapes(self, past: int, added: int) -> list[tuple[int | None, ...]]:
        """Returns each input's shape in a step, with None for the rows."""
        cache = iter(self.cache)
        shapes: list[tuple[int | None, ...]] = []
        for role, _, rank in self.inputs:
            if role == "past":
                _, heads, size = next(cache)
                shapes.append((None, heads, past, size))
            else:
                shapes.append((None, added + past * (role == "mask")) if rank == 2 else (1,) * rank)
        return shapes

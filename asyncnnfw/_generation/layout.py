"""What each input and output of a decoder is for. See csrc/generation/decoder.h."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from asyncnnfw._generation.folder import ModelFolder, refusal
from asyncnnfw._tensors.arrays import TensorSpec

LOGITS = "logits"
_PAST = re.compile(r"past_key_values(\.\d+\.(?:key|value))")
_ROLES = {
    "input_ids": "ids",
    "attention_mask": "mask",
    "position_ids": "positions",
    "use_cache_branch": "has_past",
    "num_logits_to_keep": "one",
    "logits_to_keep": "one",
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
class Layout:
    inputs: Sequence[Input]
    cache: Sequence[CacheTensor]

    @classmethod
    def of(cls, specs: Sequence[TensorSpec], folder: ModelFolder, label: str) -> Self:
        """`present_names` must have accepted the inputs' names."""
        inputs, cache = [], []
        usual_heads, usual_size = folder.cache_sizes()
        for spec in specs:
            role, rank = _ROLES.get(spec.name, "past"), len(spec.shape)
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


def present_names(inputs: Sequence[str], outputs: Sequence[str], label: str) -> dict[str, str]:
    """Names the output that continues each input of the cache. Raises if this is no decoder."""
    presents = {name: f"present{match[1]}" for name in inputs if (match := _PAST.fullmatch(name))}
    if any("encoder" in name for name in inputs):
        raise refusal(label, "is the decoder of an encoder-decoder model")
    if "input_ids" not in inputs:
        raise refusal(label, "has no input 'input_ids'")
    if LOGITS not in outputs:
        raise refusal(label, f"has no output {LOGITS!r}")
    for name in inputs:
        if name not in _ROLES and name not in presents:
            raise refusal(label, f"takes {name!r}, which is not an input that a generator can give")
    if not presents:
        raise refusal(label, "has no cache: no input is named like 'past_key_values.0.key'")
    for past, present in presents.items():
        if present not in outputs:
            raise refusal(label, f"takes {past!r}, but has no output {present!r}")
    return presents

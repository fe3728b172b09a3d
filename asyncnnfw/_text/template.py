"""Turns texts, and pairs of texts, into the tokens that a model takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncnnfw._errors import InputError, ModelError
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._text.tokenizer import Tokenizer

_PROBE = "a 1"


class Tokens(NamedTuple):
    ids: Array
    types: Array | None = None
    """None stands for zeros."""
    prompt_length: int = 0


class Template:
    """Knows the special tokens that go around one text or two, and how many tokens fit.

    A tokenizer before version 1.0 cannot truncate for one caller and not for another. So texts are
    encoded bare, and are cut and joined here.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        texts: int,
        max_length: int,
        keeps_end: bool,
        typed: bool,
        label: str,
    ) -> None:
        self.tokenizer, self.max_length, self._keeps_end = tokenizer, max_length, keeps_end
        ids, types = tokenizer.encode_with_types(*[_PROBE] * texts)
        probe = tokenizer.encode(_PROBE, add_special_tokens=False)
        # The special tokens before each text, and then those after the last.
        self._specials: list[list[int]] = []
        self._special_types: list[list[int]] = []
        self._text_types: list[int] = []
        for _ in range(texts):
            places = (i for i in range(len(ids)) if ids[i : i + len(probe)] == probe)
            if not probe or (at := next(places, None)) is None:
                raise ModelError(f"the tokenizer of {label} cannot encode {_PROBE!r}")
            self._specials.append(ids[:at])
            self._special_types.append(types[:at])
            self._text_types.append(types[at])
            ids, types = ids[at + len(probe) :], types[at + len(probe) :]
        self._specials.append(ids)
        self._special_types.append(types)
        self._has_types = typed and (any(self._text_types) or any(map(any, self._special_types)))
        self._room = max_length - sum(map(len, self._specials))
        if self._room < texts:
            raise ModelError(f"{label} takes {max_length} tokens, which leaves no room for a text")

    def encode(self, texts: Sequence[str], names: Sequence[str]) -> list[list[int]]:
        """Encodes the texts bare. An error says which of the `names` is at fault."""
        try:
            return self.tokenizer.encode_plain(list(texts))
        except Exception as error:  # The library has no class of its own.
            for text, name in zip(texts, names, strict=True):
                try:
                    text.encode()
                except UnicodeError as fault:
                    raise InputError(f"{name} is not valid Unicode: {fault}") from None
            raise InputError(f"the tokenizer failed: {error}") from None

    def prompt_length(self, prompt: str) -> int:
        """Counts the tokens of a prompt, with the special ones before it."""
        ids = self.tokenizer.encode(prompt, add_special_tokens=True) if prompt else []
        return len(ids) - bool(ids and ids[-1] in self.tokenizer.special)

    def fill(self, parts: Sequence[list[int]], truncate: bool, name: str, prompt: int) -> Tokens:
        """Joins bare texts. `prompt` is the length of the prompt that the first begins with."""
        lengths = [len(part) for part in parts]
        self._check_length(sum(lengths) + self.max_length - self._room, truncate, name)
        ids, types = list(self._specials[0]), list(self._special_types[0])
        for i, (part, kept) in enumerate(zip(parts, _shares(lengths, self._room), strict=True)):
            ids += part[len(part) - kept :] if self._keeps_end else part[:kept]
            ids += self._specials[i + 1]
            types += [self._text_types[i]] * kept + self._special_types[i + 1]
        return Tokens(
            np.array(ids, np.int32), np.array(types, np.int8) if self._has_types else None, prompt
        )

    def given(self, item: Any, truncate: bool, name: str) -> Tokens:
        """Checks a caller's own token ids, which include any special ones."""
        listed = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1)
        if not listed or not all(type(id) is int or isinstance(id, np.integer) for id in item):
            raise InputError(f"{name} must be a string or token ids, got {type(item).__name__}")
        self._check_length(len(item), truncate, name)
        if not 0 <= min(item) <= max(item) < self.tokenizer.size:
            raise InputError(
                f"{name} needs token ids from 0 to {self.tokenizer.size - 1}, got {min(item)} to "
                f"{max(item)}; send text, or the ids of this model's own tokenizer"
            )
        ids, (first, *_, last) = np.array(item, np.int32), self._specials
        if ids[: len(first)].tolist() != first or ids[len(ids) - len(last) :].tolist() != last:
            raise InputError(
                f"{name} must begin with {first} and end with {last}, as this model's own ids "
                "do; send text, which LangChain does with check_embedding_ctx_length=False"
            )
        if (extra := len(ids) - self.max_length) > 0:
            at = len(self._specials[0]) + (0 if self._keeps_end else self._room)
            ids = np.delete(ids, slice(at, at + extra))
        return Tokens(ids)

    def _check_length(self, length: int, truncate: bool, name: str) -> None:
        if not length:
            raise InputError(f"{name} has no tokens, and the model needs at least one")
        if length > self.max_length and not truncate:
            raise InputError(
                f"{name} has {length} tokens, and the model takes at most {self.max_length}; "
                "shorten it, or pass truncate=True"
            )


def _shares(lengths: Sequence[int], room: int) -> Sequence[int]:
    """Says how much of each text is kept. Of a pair, the longer is cut first."""
    if sum(lengths) <= room:
        return lengths
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]

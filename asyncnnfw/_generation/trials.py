"""Finds how a decoder may be run, by comparing logits with those of the plainest way."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from asyncnnfw._errors import ClosedError, InferenceError, ModelError
from asyncnnfw._generation.decoder import Decoder
from asyncnnfw._generation.layout import Method, Sharing
from asyncnnfw._tensors.dtypes import Array

SLOTS = 3
LONGEST = 24  # Tokens.

_PROMPTS = (13, 22, 4)  # Their lengths, if the context has room.
_STEPS = 2
# Shares of the spread of a row's logits.
_FLOAT32, _HALF, _QUANTIZED = 2e-4, 2e-2, 0.25

Texts = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Verdict:
    method: Method
    vocabulary: int
    reason: str | None
    """Why streams of different lengths do not share steps."""


@dataclass
class Trials:
    decoder: Decoder
    abandoned: threading.Event
    context: int
    may_work_in_place: bool
    is_half: bool
    is_quantized: bool

    def decide(self, obstacle: str | None, has_mask: bool) -> Verdict:
        """`obstacle` says why streams must not share steps, if that is known already."""
        self.decoder.start_over(Method())
        try:
            vocabulary = self._step({0: [0]}).shape[1]
            texts = self._texts(vocabulary)
            alone = [self._logits(Method(), [text])[0] for text in texts]
            whole = self._whole(texts[0])
        except InferenceError as error:
            raise ModelError(f"the model fails on a short prompt: {error}") from None
        if any(np.isnan(each).any() for each in alone):
            raise ModelError("the model gives NaN logits for a short prompt")
        if not self._agree(whole, alone[0][-1], other_kernels=True):
            raise ModelError(
                "the model's logits change when its past comes from its cache; export it again"
            )

        method = Method()
        if self.may_work_in_place:
            in_place = Method(in_place=True)
            if self._holds(lambda: self._logits(in_place, texts[:1])[0], alone[0]):
                method = in_place
        pieces = self._holds(lambda: self._in_pieces(method, texts[0]), whole, other_kernels=True)
        method = replace(method, pieces=pieces)
        if not (reason := obstacle):
            sharing, reason = self._sharing(method, texts, alone, has_mask)
            method = replace(method, sharing=sharing)
        self.decoder.start_over(method)
        return Verdict(method, vocabulary, reason)

    def _sharing(
        self, method: Method, texts: Texts, alone: Sequence[Array], has_mask: bool
    ) -> tuple[Sharing, str | None]:
        equal = replace(method, sharing="equal_lengths")
        try:
            # A quantized model has other kernels for one row than for several. So its rows are held
            # to what they give among copies of themselves.
            expected = alone
            if self.is_quantized:
                expected = [self._logits(equal, [text] * SLOTS)[0] for text in texts]
                if not self._agree(np.array(expected), np.array(alone), other_kernels=True):
                    return "none", "a stream's logits change with the size of its batch"
            sides: list[Sharing] = ["padded_right"] if has_mask else []
            if has_mask and not method.in_place:
                sides.insert(0, "padded_left")
            for side in sides:
                padded = replace(method, sharing=side)
                if self._holds(lambda: self._logits(padded, texts), np.array(expected)):  # noqa: B023
                    return side, None
            others = [np.resize(text, len(texts[1])).tolist() for text in (texts[0], texts[2])]
            among_others = self._logits(equal, [others[0], texts[1], others[1]])[1]
        except InferenceError as error:
            return "none", f"the model fails on several rows: {error}"
        if not self._agree(among_others, expected[1]):
            return "none", "a stream's logits change with the other streams in its batch"
        cause = "padding on either side changes its logits" if has_mask else "it takes no mask"
        return "equal_lengths", f"only streams of equal length share this model's steps: {cause}"

    def _texts(self, vocabulary: int) -> Texts:
        random = np.random.default_rng(0)
        scale = min(1, (self.context - _STEPS) / (LONGEST - _STEPS))
        lengths = [max(int(length * scale), 1) + _STEPS for length in _PROMPTS]
        # The end of a vocabulary may be rows that were never trained.
        return [random.integers(0, vocabulary * 3 // 4 + 1, n).tolist() for n in lengths]

    def _logits(self, method: Method, texts: Texts) -> Array:
        """For each text, those of its last few tokens, which are stepped through together."""
        self.decoder.start_over(method)
        for slot, text in enumerate(texts):
            self._step({slot: text[:-_STEPS]})
        steps = [
            self._step({slot: [text[k]] for slot, text in enumerate(texts)})
            for k in range(-_STEPS, 0)
        ]
        return np.stack(steps, axis=1)

    def _whole(self, text: Sequence[int]) -> Array:
        self.decoder.start_over(Method())
        return self._step({0: text})

    def _in_pieces(self, method: Method, text: Sequence[int]) -> Array:
        self.decoder.start_over(method)
        self._step({0: text[: len(text) // 2]})
        return self._step({0: text[len(text) // 2 :]})

    def _step(self, tokens: dict[int, Sequence[int]]) -> Array:
        if self.abandoned.is_set():
            raise ClosedError("opening the generator was cancelled")
        return self.decoder.step(tokens)

    def _holds(
        self, run: Callable[[], Array], expected: Array, other_kernels: bool = False
    ) -> bool:
        try:
            return self._agree(run(), expected, other_kernels)
        except InferenceError:
            return False

    def _agree(self, got: Array, expected: Array, other_kernels: bool = False) -> bool:
        share = _HALF if self.is_half else _FLOAT32
        if other_kernels and self.is_quantized:
            share = _QUANTIZED
        # A model may rule tokens out with huge negative logits, so the spread is of the upper half.
        spread = expected.max(-1, keepdims=True) - np.median(expected, -1, keepdims=True)
        # Rounding also grows with an offset that all the logits share, as GPT-2's do.
        allowed = share * spread + min(share, _HALF) / 8 * np.abs(expected)
        with np.errstate(invalid="ignore"):
            return bool(((got == expected) | (np.abs(got - expected) <= allowed)).all())

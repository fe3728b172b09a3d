"""Finds how a decoder may be run, by comparing logits with those of the plainest way."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from asyncnnfw._errors import InferenceError, ModelError
from asyncnnfw._generation.decoder import Decoder
from asyncnnfw._generation.layout import Method, Sharing
from asyncnnfw._runtime.jobs import Job
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._trials.comparison import Tolerance, difference

SLOTS = 3
LONGEST = 68  # Tokens.

# The lengths of trial prompts. Engines have other kernels for long ones: WebGPU's attention in
# ONNX Runtime 1.32 can be right for 31 tokens and wrong for 32.
_PROMPTS = (66, 13, 4)
_STEPS = 2
# These are shares of the spread of a row's logits.
_FLOAT32, _HALF = Tolerance("float32", 2e-4), Tolerance("float16", 2e-2)
# This is a share of the change that another past makes: 0.04 in SmolLM2 int4, 1 for bad padding.
_QUANTIZED = 0.15
_SECOND_OPINIONS = 8  # Texts.

Text = Sequence[int]


@dataclass(frozen=True)
class TrialResult:
    method: Method
    vocabulary: int
    reason: str | None
    """Why streams of different lengths do not share steps."""


@dataclass
class Trials:
    decoder: Decoder
    job: Job
    context: int
    may_work_in_place: bool
    is_half: bool
    is_quantized: bool
    needs_same_bits: bool = False
    """Whether streams may share a step only if that leaves every bit of their logits as it is."""
    original: Callable[[], "Trials"] | None = None
    """Loads the float model that we made this one from."""

    def matches(self, reference: Decoder) -> bool:
        """Whether the same model on another device gives these logits."""
        other = replace(self, decoder=reference)
        texts = self._texts(other._whole([0]).shape[1])
        slack = other._slack(texts[1])
        return all(
            self._holds(partial(self._alone, text), other._alone(text), slack) for text in texts
        )

    def decide(
        self, fault: str | None, obstacle: str | None, has_mask: bool, may_share: bool
    ) -> TrialResult:
        """`fault` says how the graph mixes rows, and `obstacle` why else it takes only one."""
        try:
            vocabulary = self._whole([0]).shape[1]
            texts = self._texts(vocabulary)
            alone = np.array([self._alone(text) for text in texts])
            slack = self._slack(texts[1])
            whole = [self._whole(text) for text in texts]
        except InferenceError as error:
            raise ModelError(f"the model fails on a short prompt: {error}") from None
        if np.isnan(alone).any():
            raise ModelError("the model gives NaN logits for a short prompt")
        # Dynamic quantization mixes a prompt's tokens too, so these two may differ by any amount.
        if not (fault and self.is_quantized) and not all(
            self._agree(at_once, in_steps[-1:], slack)
            or self._was_rounding(Trials._keeps_its_past, text)
            for text, at_once, in_steps in zip(texts, whole, alone, strict=True)
        ):
            raise ModelError(
                "the model's logits change when its past comes from its cache; export it again"
            )

        method, in_place = Method(), Method(in_place=True)
        if self.may_work_in_place and self._holds(
            partial(self._alone, texts[0], in_place), alone[0]
        ):
            method = in_place
        pieces = self._takes_pieces(texts[0], method, slack) or self._was_rounding(
            partial(Trials._takes_pieces, method=method), texts[0]
        )
        method = replace(method, pieces=pieces, retraces=self.is_quantized or not pieces)
        if not (reason := fault or obstacle):
            sharing, reason = self._sharing(method, texts, alone, slack, has_mask)
            method = replace(method, sharing=sharing)
            if may_share and sharing != "none":
                method = replace(method, filler=self._needs_filler(method, texts[2], texts[1]))
        self.decoder.start_over(method)
        return TrialResult(method, vocabulary, reason)

    def _was_rounding(self, check: Callable[["Trials", Text], bool], text: Text) -> bool:
        """Whether a quantized model that has failed a check shows that rounding was the cause.

        A prompt and a step differ in their last bits. Where that tips one value to another integer,
        every later layer rounds differently, which can move logits as far as a lost token does. So
        no slack tells the two apart. But a fault shows on every text of the same length, and in the
        float model too. The model is cleared only if one of those passes with no slack at all.
        """
        if not self.is_quantized:
            return False
        if self.original:
            return check(self.original(), text)
        random = np.random.default_rng(1)
        texts = (random.integers(0, max(text) + 1, len(text)) for _ in range(_SECOND_OPINIONS))
        return any(check(self, other.tolist()) for other in texts)

    def _keeps_its_past(self, text: Text) -> bool:
        return self._holds(partial(self._whole, text), self._alone(text)[-1:])

    def _takes_pieces(self, text: Text, method: Method, slack: float = 0) -> bool:
        """Whether a prompt may be cut anywhere, and a beginning be used for another ending."""
        half, kept = len(text) // 2, len(text) * 3 // 4

        def add_after_half(rest: Text) -> Array:
            self.decoder.truncate(0, half)
            return self._step({0: rest})

        def after_kept() -> Array:
            self.decoder.truncate(0, kept)
            return self._step({0: text[:1]})

        try:
            whole = self._whole(text)
            self.decoder.start_over(method)
            self._step({0: text[:half]})
            in_pieces, before = add_after_half(text[half:]), after_kept()
            add_after_half([*text[half:kept], *_other(text[kept:])])
            return self._agree(in_pieces, whole, slack) and self._agree(after_kept(), before)
        except InferenceError:
            return False

    def _sharing(
        self, method: Method, texts: Sequence[Text], alone: Array, slack: float, has_mask: bool
    ) -> tuple[Sharing, str | None]:
        def holds(sharing: Sharing, texts: Sequence[Text], rows: slice) -> bool:
            shared = replace(method, sharing=sharing)
            got = self._logits(shared, texts)
            if not self._agree(got[rows], alone[rows], slack):
                return False
            if self.needs_same_bits and not np.array_equal(got[rows], alone[rows]):
                return False
            # Slack could hide a leak. With the same shapes, the same kernels must give the same.
            others = [_other(texts[0]), texts[1], _other(texts[2])]
            return not slack or self._agree(self._logits(shared, others)[1], got[1])

        sides: list[Sharing] = ["padded_left", "padded_right"]
        if method.in_place:
            sides = ["padded_right"]
        elif self.needs_same_bits:
            sides = []  # Masked padding changes the order of sums, if only now and then.
        for side in sides if has_mask else ():
            with suppress(InferenceError):
                if holds(side, texts, slice(None)):
                    return side, None
        try:
            equal = [np.resize(text, len(texts[1])).tolist() for text in texts]
            if not holds("equal_lengths", equal, slice(1, 2)):
                return "none", "a stream's logits change with the other streams in its batch"
        except InferenceError as error:
            return "none", f"the model fails on several rows: {error}"
        cause = "padding on either side changes its logits" if has_mask else "it takes no mask"
        return "equal_lengths", f"only streams of equal length share this model's steps: {cause}"

    def _needs_filler(self, method: Method, text: Text, longer: Text) -> bool:
        """Whether a lone step differs from a shared one, and a filler row all but ends that."""
        neighbour = _other(text) if method.sharing == "equal_lengths" else longer
        try:
            shared = self._logits(method, [text, neighbour])[0]
            lone = _distances(self._alone(text, method), shared).max()
            if lone == 0:
                return False
            filled = _distances(self._alone(text, replace(method, filler=True)), shared).max()
        except InferenceError:
            return False
        return bool(filled <= lone / 10)

    def _texts(self, vocabulary: int) -> list[Text]:
        random = np.random.default_rng(0)
        scale = min(1, (self.context - _STEPS) / (LONGEST - _STEPS))
        lengths = [max(int(length * scale), 1) + _STEPS for length in _PROMPTS]
        # The end of a vocabulary may be rows that were never trained.
        return [random.integers(0, vocabulary * 3 // 4 + 1, n).tolist() for n in lengths]

    def _slack(self, text: Text) -> float:
        """Estimates how far a quantized model's logits may move under another kernel."""
        if not self.is_quantized:
            return 0
        another = self._alone([*_other(text[:-_STEPS]), *text[-_STEPS:]])
        return _QUANTIZED * float(_distances(another, self._alone(text)).mean())

    def _logits(self, method: Method, texts: Sequence[Text]) -> Array:
        self.decoder.start_over(method)
        for slot, text in enumerate(texts):
            self._step({slot: text[:-_STEPS]})
        steps = [
            self._step({slot: [text[k]] for slot, text in enumerate(texts)})
            for k in range(-_STEPS, 0)
        ]
        return np.stack(steps, axis=1)

    def _alone(self, text: Text, method: Method | None = None) -> Array:
        logits: Array = self._logits(method or Method(), [text])[0]
        return logits

    def _whole(self, text: Text) -> Array:
        self.decoder.start_over(Method())
        return self._step({0: text})

    def _step(self, tokens: dict[int, Text]) -> Array:
        self.job.check()
        return self.decoder.step(tokens)

    def _holds(self, run: Callable[[], Array], expected: Array, slack: float = 0) -> bool:
        try:
            return self._agree(run(), expected, slack)
        except InferenceError:
            return False

    def _agree(self, got: Array, expected: Array, slack: float = 0) -> bool:
        # A model may rule tokens out with huge negative logits, so the spread is of the upper half.
        spread = expected.max(-1, keepdims=True) - np.median(expected, -1, keepdims=True)
        # Rounding also grows with an offset that all the logits share, as GPT-2's do.
        size, tolerance = spread + np.abs(expected) / 8, _HALF if self.is_half else _FLOAT32
        differs = difference(expected, got, tolerance, np.nan_to_num(size, posinf=0))
        return not differs or bool((_distances(got, expected) < slack).all())


def _other(text: Text) -> Text:
    return [token // 2 if token else 1 for token in text]


def _distances(a: Array, b: Array) -> Array:
    """Measures each row's typical difference, ignoring an offset that all its logits share."""
    with np.errstate(invalid="ignore"):
        distances: Array = np.where(a == b, 0, a - b).std(-1)
    return distances

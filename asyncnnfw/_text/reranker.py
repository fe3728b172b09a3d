"""From a query and passages to scores."""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from asyncnnfw._errors import InputError
from asyncnnfw._options import require
from asyncnnfw._runtime.opener import Opener
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._text.encoder import Encoder, ModelName, Precision, SessionOptions, listed

if TYPE_CHECKING:
    from asyncnnfw._text.template import Tokens

_NEEDS_ASYNC_WITH = "a reranker needs `async with asyncnnfw.open_reranker(model) as reranker:`"


class Reranker(Encoder):
    """A model that scores passages against a query. Get one from `open_reranker`.

    Any loop or thread may use it.
    """

    __module__ = "asyncnnfw"
    _NEEDS_ASYNC_WITH = _NEEDS_ASYNC_WITH
    _RERANKS = True

    async def score(
        self,
        query: str,
        passages: Sequence[str],
        *,
        truncate: bool = False,
        timeout: float | None = None,
        priority: int = 0,
    ) -> Array:
        """Returns a float32 array with a score for each passage. A higher one is a better match.

        Args:
            query: The text that each passage is paired with.
            passages: A list of strings, of any length.
            truncate: Whether to cut a pair to `max_length` tokens, the longer text first. Otherwise
                a longer pair is an `InputError`, and nothing runs.
            timeout: The seconds that the whole call may take.
            priority: A higher one goes first.
        """
        scores, _ = await score_counted(
            self, query, passages, truncate=truncate, timeout=timeout, priority=priority
        )
        return scores


async def score_counted(
    reranker: Reranker,
    query: str,
    passages: Sequence[str],
    *,
    truncate: bool = False,
    timeout: float | None = None,
    priority: int = 0,
) -> tuple[Array, int]:
    """Also counts the tokens of all the pairs."""
    _check_text("query", query)
    require(isinstance(truncate, bool), "truncate", truncate, "True or False")
    template = reranker._template
    prompt, prompt_length = reranker._loaded.prompts[None]
    first = functools.cache(lambda: template.encode([prompt + query], ["query"])[0])

    def tokenize(start: int, items: Sequence[Any]) -> Iterator["Tokens"]:
        names = [f"passages[{start + i}]" for i in range(len(items))]
        for name, item in zip(names, items, strict=True):
            _check_text(name, item)
        for ids, name in zip(template.encode(items, names), names, strict=True):
            yield template.fill([first(), ids], truncate, f"{name} with the query", prompt_length)

    items, shared = listed("passages", passages), len(prompt) + len(query)
    scores, tokens = await reranker._encode(items, tokenize, shared, timeout, priority)
    return scores.reshape(-1), tokens


def _check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, got {type(text).__name__}")


class RerankerOpener(Opener[Reranker]):
    """What `open_reranker` returns: await it, or enter it with `async with`."""

    __module__ = "asyncnnfw"
    _NEEDS_ASYNC_WITH = _NEEDS_ASYNC_WITH


def open_reranker(
    model: ModelName, *, precision: Precision = "float32", **options: Unpack[SessionOptions]
) -> RerankerOpener:
    """Loads a cross-encoder, with the tokenizer and the activation that its files give.

    Use it with `async with`, or await it and later await `reranker.aclose()`.

    Args:
        model: A name such as "hf://cross-encoder/ms-marco-MiniLM-L6-v2", or a local folder of the
            same layout.
        precision: "int8" quantizes the model, and keeps the result for the next start.
        options: Those of `open_session` that apply, such as `device`, `workers` and `max_queue`.
    """
    return RerankerOpener(Reranker._open(model, precision, options))

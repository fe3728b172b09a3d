"""From texts to vectors."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from asyncnnfw._errors import InputError
from asyncnnfw._options import require
from asyncnnfw._runtime.opener import Opener
from asyncnnfw._tensors.dtypes import Array
from asyncnnfw._text.encoder import Encoder, ModelName, Precision, SessionOptions, listed

if TYPE_CHECKING:
    from asyncnnfw._text.template import Tokens

_NEEDS_ASYNC_WITH = "an embedder needs `async with asyncnnfw.open_embedder(model) as embedder:`"


class Embedder(Encoder):
    """A model that turns texts into vectors. Get one from `open_embedder`.

    Any loop or thread may use it.
    """

    __module__ = "asyncnnfw"
    _NEEDS_ASYNC_WITH = _NEEDS_ASYNC_WITH
    _RERANKS = False

    @property
    def size(self) -> int:
        """How many numbers a vector has."""
        return self._loaded.size

    @property
    def normalizes(self) -> bool:
        """Whether the model scales each vector to length 1."""
        return self._loaded.normalizes

    async def embed(
        self,
        texts: Sequence[str],
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
        timeout: float | None = None,
        priority: int = 0,
    ) -> Array:
        """Returns a float32 array of shape (len(texts), size).

        Args:
            texts: A list of strings, of any length. Each shares batches with other callers' texts.
            prompt_name: Which of the model's prompts to put before each text, such as "query". By
                default, the model's default prompt, if it has one.
            truncate: Whether to cut a text to `max_length` tokens. Otherwise a longer one is an
                `InputError`, and nothing runs.
            timeout: The seconds that the whole call may take.
            priority: A higher one goes first.
        """
        vectors, _ = await embed_counted(
            self,
            texts,
            prompt_name=prompt_name,
            truncate=truncate,
            timeout=timeout,
            priority=priority,
        )
        return vectors


async def embed_counted(
    embedder: Embedder,
    texts: Sequence[str | Sequence[int]],
    *,
    prompt_name: str | None = None,
    truncate: bool = False,
    timeout: float | None = None,
    priority: int = 0,
) -> tuple[Array, int]:
    """Also counts the tokens. An item may be token ids, to which nothing is added."""
    template, prompts = embedder._template, embedder._loaded.prompts
    if not isinstance(prompt_name, str | None) or prompt_name not in prompts:
        names = [name for name in prompts if name is not None]
        raise InputError(f"prompt_name must be one of {names} or None, got {prompt_name!r:.200}")
    require(isinstance(truncate, bool), "truncate", truncate, "True or False")
    prompt, prompt_length = prompts[prompt_name]

    def tokenize(start: int, items: Sequence[Any]) -> Iterator["Tokens"]:
        names = [f"texts[{start + i}]" for i in range(len(items))]
        strings = [prompt + item if isinstance(item, str) else "" for item in items]
        for item, ids, name in zip(items, template.encode(strings, names), names, strict=True):
            if isinstance(item, str):
                yield template.fill([ids], truncate, name, prompt_length)
                continue
            yield template.given(item, truncate, name)
            if prompt and prompt_name is not None:
                raise InputError(f"{name} is token ids, which take no prompt; send it as text")

    return await embedder._encode(listed("texts", texts), tokenize, len(prompt), timeout, priority)


class EmbedderOpener(Opener[Embedder]):
    """What `open_embedder` returns: await it, or enter it with `async with`."""

    __module__ = "asyncnnfw"
    _NEEDS_ASYNC_WITH = _NEEDS_ASYNC_WITH


def open_embedder(
    model: ModelName, *, precision: Precision = "float32", **options: Unpack[SessionOptions]
) -> EmbedderOpener:
    """Loads an embedding model, with the tokenizer, pooling and prompts that its files give.

    Use it with `async with`, or await it and later await `embedder.aclose()`.

    Args:
        model: A name such as "hf://sentence-transformers/all-MiniLM-L6-v2", or a local folder of
            the same layout.
        precision: "int8" quantizes the model, and keeps the result for the next start.
        options: Those of `open_session` that apply, such as `device`, `workers` and `max_queue`.
    """
    return EmbedderOpener(Embedder._open(model, precision, options))

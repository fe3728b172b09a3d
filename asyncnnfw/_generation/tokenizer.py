"""A folder's tokenizer and chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from asyncnnfw._errors import InputError, ModelError, needs_extra
from asyncnnfw._generation.folder import ModelFolder, read_json

with needs_extra("generate"):
    import jinja2
    import jinja2.sandbox
    import tokenizers

# transformers adds these tags to mark the assistant's words for training. They change no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Tokenizer:
    """Any thread may use it."""

    def __init__(self, folder: ModelFolder) -> None:
        text = folder.text("tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library has no class of its own.
            raise ModelError(
                f"cannot read {str(folder.path / 'tokenizer.json')!r}: {error}"
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._special = folder.special_tokens()
        end = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        self.end_tokens: set[int] = set() if end is None else {end}
        added = self._tokenizer.get_added_tokens_decoder()
        self._special_ids = {token: each.content for token, each in added.items() if each.special}
        # A template that does not compile leaves the model fit for plain text.
        self._template: jinja2.Template | str | None = None
        if source := _template_source(folder):
            try:
                self._template = _compile(source)
            except jinja2.TemplateError as error:
                self._template = f"the chat template in {str(folder.path)!r} is wrong: {error}"

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=True)
        return text

    def unprinted(self, token: int) -> str | None:
        """For a token that `decode` leaves out, how it is spelled. Otherwise None."""
        known = self._tokenizer.id_to_token(token) is not None
        return self._special_ids.get(token) if known else ""

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """A chat as the model's text, up to where the assistant's reply begins."""
        if self._template is None:
            raise InputError("the model has no chat template, so give the prompt as text")
        if isinstance(self._template, str):
            raise ModelError(self._template)
        try:
            return self._template.render(
                self._special, messages=messages, add_generation_prompt=True, tools=None
            )
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(
                f"the chat template does what Jinja's sandbox forbids: {error}"
            ) from None
        except Exception as error:  # A template is code, and may raise anything.
            raise InputError(f"the chat template refuses these messages: {error!s:.300}") from None


def _template_source(folder: ModelFolder) -> str | None:
    if (folder.path / "chat_template.jinja").exists():
        return folder.text("chat_template.jinja")
    settings = {**folder.tokenizer_config, **read_json(folder.path / "chat_template.json")}
    source = settings.get("chat_template")
    if isinstance(source, list):  # Several, by name.
        defaults = (e for e in source if isinstance(e, dict) and e.get("name") == "default")
        source = next(defaults, {}).get("template")
    return source if isinstance(source, str) else None


def _compile(source: str) -> jinja2.Template:
    """With the settings and helpers that templates on the Hugging Face Hub are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: object, **options: Any) -> str:  # Jinja's own escapes for HTML.
        return json.dumps(value, **{"ensure_ascii": False, **options})

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    plain = _GENERATION_TAG.sub(
        lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if 1'}{tag[3]}", source
    )
    return environment.from_string(plain)

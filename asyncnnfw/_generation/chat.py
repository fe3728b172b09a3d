"""Turns a chat into token ids, so that only the template can write a marker.

A marker is a token that gives a chat its structure, such as <|im_end|>. A template may cut, join or
change the messages, so searching them for markers would not do. Instead it renders a second copy,
in which the characters that markers begin and end with are masked. The markers there are its own.
"""

import functools
import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from asyncnnfw._errors import InputError, ModelError, needs_extra
from asyncnnfw._generation.folder import ModelFolder, read_json
from asyncnnfw._text.tokenizer import Tokenizer

with needs_extra("generate"):
    import jinja2
    import jinja2.sandbox

_FIRST_MASK = 0xD800  # Masks are lone surrogates, which no valid text holds.
_BRACKETED = re.compile(r"[^\w\s].*\w.*[^\w\s]")
# transformers adds these tags to mark the assistant's words for training. They change no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    """Any thread may use it. A missing or broken template fails only chats, not plain text."""

    def __init__(self, folder: ModelFolder) -> None:
        self.source = _source(folder)
        self.variables = folder.special_tokens()
        self._compiled: jinja2.Template | str
        try:
            self._compiled = _compile(self.source)
        except jinja2.TemplateError as error:
            self._compiled = f"the chat template in {str(folder.path)!r} is wrong: {error}"

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Returns the text up to where the assistant's reply begins."""
        if not self.source:
            raise InputError("the model has no chat template, so give the prompt as text")
        if isinstance(self._compiled, str):
            raise ModelError(self._compiled)
        try:
            return self._compiled.render(
                self.variables, messages=messages, add_generation_prompt=True, tools=None
            )
        except jinja2.exceptions.SecurityError as error:
            raise ModelError(
                f"the chat template does what Jinja's sandbox forbids: {error}"
            ) from None
        except Exception as error:  # A template is code, and may raise anything.
            raise InputError(f"the chat template refuses these messages: {error!s:.300}") from None


def _source(folder: ModelFolder) -> str:
    if (folder.path / "chat_template.jinja").exists():
        return folder.text("chat_template.jinja")
    settings = {**folder.tokenizer_config, **read_json(folder.path / "chat_template.json")}
    source = settings.get("chat_template")
    if isinstance(source, list):  # The file names several templates.
        defaults = (e for e in source if isinstance(e, dict) and e.get("name") == "default")
        source = next(defaults, {}).get("template")
    return source if isinstance(source, str) else ""


def _compile(source: str) -> jinja2.Template:
    """Uses the settings and helpers that templates on the Hugging Face Hub are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: object, **options: Any) -> str:  # Jinja's own filter escapes for HTML.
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


class ChatEncoder:
    """Any thread may use it."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = template, tokenizer
        # Not every model marks these as special. Other added tokens are mere words or spaces.
        written = " ".join([template.source, *template.variables.values()])
        self._markers = {
            token: text
            for token, text in tokenizer.added.items()
            if (token in tokenizer.special and text.strip())
            or (text in written and _BRACKETED.fullmatch(text))
        }
        spellings = sorted(self._markers.values(), key=len, reverse=True)
        self._any_marker = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        edges = {edge for text in spellings for edge in (text.strip()[0], text.strip()[-1])}
        self._masks = {ord(edge): _FIRST_MASK + i for i, edge in enumerate(edges)}
        # Templates read words, such as the roles. So a letter is masked only in a whole marker.
        self._symbol_masks = {c: mask for c, mask in self._masks.items() if not chr(c).isalnum()}
        self._aliases = {text: secrets.token_hex(16) for text in spellings}

    def encode(
        self, messages: Sequence[Mapping[str, Any]], encode: Callable[[Tokenizer, str], list[int]]
    ) -> list[int]:
        text = self._template.render(messages)
        ids = encode(self._tokenizer, text)
        own = found = self._markers_in(ids)
        if (masked := self._masked(messages)) != messages:
            text = self._template.render(masked)
            blanked = text.translate(dict.fromkeys(self._masks.values(), "."))
            own = self._markers_in(self._tokenizer.encode(blanked, False))
        # A tokenizer may also normalize other text into a marker.
        if found == own and len(found) <= len(self._any_marker.findall(text)):
            return ids
        text = self._any_marker.sub(lambda marker: self._aliases[marker[0]], text)
        return encode(self._by_aliases, text.translate({m: c for c, m in self._masks.items()}))

    def _markers_in(self, ids: Sequence[int]) -> list[int]:
        return [token for token in ids if token in self._markers]

    @functools.cached_property
    def _by_aliases(self) -> Tokenizer:
        """This tokenizer knows the markers only by unguessable spellings. Few chats need it."""
        return self._tokenizer.respelled(self._aliases)

    def _masked(self, value: Any) -> Any:
        if isinstance(value, str):
            value = value.translate(self._symbol_masks)
            return self._any_marker.sub(lambda marker: marker[0].translate(self._masks), value)
        if isinstance(value, Mapping):
            return {self._masked(key): self._masked(each) for key, each in value.items()}
        return list(map(self._masked, value)) if isinstance(value, list | tuple) else value

"""A folder's chat template, which turns messages into the model's text."""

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

# transformers adds these tags to mark the assistant's words for training. They change no text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    """Any thread may use it. One that is missing or wrong leaves the model fit for plain text."""

    def __init__(self, folder: ModelFolder) -> None:
        self.source = _source(folder)
        self.variables = folder.special_tokens()
        self._compiled: jinja2.Template | str
        try:
            self._compiled = _compile(self.source)
        except jinja2.TemplateError as error:
            self._compiled = f"the chat template in {str(folder.path)!r} is wrong: {error}"

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The text up to where the assistant's reply begins."""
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
    if isinstance(source, list):  # Several, by name.
        defaults = (e for e in source if isinstance(e, dict) and e.get("name") == "default")
        source = next(defaults, {}).get("template")
    return source if isinstance(source, str) else ""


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

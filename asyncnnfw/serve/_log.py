"""The server's loggers. A client's text goes into a message only as `%r`, so it stays text."""

import logging

logger = logging.getLogger("asyncnnfw.serve")
request_logger = logging.getLogger("asyncnnfw.serve.requests")

_MAX_CHARACTERS = 20_000


def harmless(text: str) -> str:
    """Escapes control codes, and marks each further line so that none can pass for a record."""
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]} ... {text[-_MAX_CHARACTERS // 4 :]}"
    return "\n  | ".join(
        line if line.isprintable() else "".join(map(_escaped, line)) for line in text.split("\n")
    )


def _escaped(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


def _make_traceback_harmless(record: logging.LogRecord) -> bool:
    """An exception may quote a client. A formatter uses `exc_text` in place of making its own."""
    if record.exc_info:
        record.exc_text = harmless(logging.Formatter().formatException(record.exc_info))
    return True


logger.addFilter(_make_traceback_harmless)

"""Loggers whose records say which run they belong to."""

import logging
from contextvars import ContextVar

current_run: ContextVar[str | None] = ContextVar("calfkit_run", default=None)


def get_logger(name: str) -> logging.Logger:
    """Return the logger `calfkit.<name>`. Each record has a `correlation_id`, or `None`."""
    logger = logging.getLogger(f"calfkit.{name}")
    logger.addFilter(_add_correlation_id)
    return logger


def printable(text: str) -> str:
    """Escape whatever in a model's or a user's text could drive a terminal or forge a log line."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _add_correlation_id(record: logging.LogRecord) -> bool:
    record.correlation_id = current_run.get()
    return True

"""Loggers whose records say which run they belong to."""

import logging
from contextvars import ContextVar

current_run: ContextVar[str | None] = ContextVar("calfkit_run", default=None)


def get_logger(name: str) -> logging.Logger:
    """Return the logger `calfkit.<name>`. Each record has a `correlation_id`, or `None`."""
    logger = logging.getLogger(f"calfkit.{name}")
    logger.addFilter(_add_correlation_id)
    return logger


def _add_correlation_id(record: logging.LogRecord) -> bool:
    record.correlation_id = current_run.get()
    return True

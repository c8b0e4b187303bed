"""Closing an aiokafka client without depending on the broker being there."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from calfkit_core.logs import get_logger

logger = get_logger("kafka")

_closing: set[asyncio.Task[Any]] = set()


async def close_quickly(closing: Coroutine[Any, Any, Any]) -> None:
    """Wait a second for `closing`. After that it goes on alone, since it still frees sockets."""
    await asyncio.wait([close_later(closing)], timeout=1)


def close_later(closing: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    task = asyncio.create_task(closing)
    _closing.add(task)
    task.add_done_callback(_closed)
    return task


def _closed(task: asyncio.Task[Any]) -> None:
    _closing.discard(task)
    if not task.cancelled() and task.exception():
        logger.debug("A Kafka client did not close cleanly.", exc_info=task.exception())

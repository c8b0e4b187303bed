"""Waiting for a broker that is away."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from calfkit_core.exceptions import MeshUnavailableError
from calfkit_core.logs import get_logger

logger = get_logger("worker")

_T = TypeVar("_T")
_LONGEST_PAUSE = 2.0


class BrokerRetry:
    """Tries an operation until the broker answers. An outage is logged once, not once a record."""

    def __init__(self) -> None:
        self.long_waits: dict[object, MeshUnavailableError] = {}
        """The latest error of each operation that has been failing for some seconds."""
        self._waiting = 0

    async def __call__(self, operation: Callable[[], Awaitable[_T]]) -> _T:
        try:
            return await operation()
        except MeshUnavailableError as error:
            if not self._waiting:
                logger.warning("Waiting for the broker. %s", error)
        self._waiting += 1
        key, pause = object(), 0.05
        try:
            while True:
                await asyncio.sleep(pause)
                try:
                    return await operation()
                except MeshUnavailableError as error:
                    if pause == _LONGEST_PAUSE:
                        self.long_waits[key] = error
                    pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self._waiting -= 1
            self.long_waits.pop(key, None)

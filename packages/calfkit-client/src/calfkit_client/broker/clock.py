"""Times whatever ends at a moment of `Transport.now()`, which a test's broker can move."""

import asyncio
from contextlib import AbstractAsyncContextManager
from typing import Literal, TypeAlias

Timed: TypeAlias = Literal["work", "wait", "routine"]
"""Code that is running, a wait for a set moment, or a pause between two rounds of upkeep."""


class Clock:
    def timeout(
        self, seconds: float | None, of: Timed
    ) -> AbstractAsyncContextManager[asyncio.Timeout]:
        """`asyncio.timeout`, by this clock."""
        return asyncio.timeout(seconds)

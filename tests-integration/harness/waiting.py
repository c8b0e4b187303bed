"""Waiting on a condition."""

import asyncio
import inspect
import time


async def eventually(condition, timeout=30):
    """Call `condition`, plain or async, until it gives something true, and return that."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if inspect.isawaitable(result):
            result = await result
        if result:
            return result
        if time.monotonic() > deadline:
            raise AssertionError(f"The condition still gave {result!r} after {timeout:g} s.")
        await asyncio.sleep(0.02)

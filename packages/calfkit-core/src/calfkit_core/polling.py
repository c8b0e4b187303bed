"""Looking or trying again until something holds, where nothing announces the change."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, TypeVar, overload

_T = TypeVar("_T")


@overload
async def poll(
    look: Callable[[], Awaitable[_T]],
    until: Callable[[_T], object] = ...,
    *,
    every: float = ...,
    times: int | None = ...,
) -> _T: ...
@overload
async def poll(
    look: Callable[[], _T],
    until: Callable[[_T], object] = ...,
    *,
    every: float = ...,
    times: int | None = ...,
) -> _T: ...
async def poll(
    look: Callable[[], object],
    until: Callable[[Any], object] = bool,
    *,
    every: float = 0.1,
    times: int | None = None,
) -> object:
    """Return the first thing seen that satisfies `until`, or else the last of `times` looks.

    Looks are counted, not timed: a process that was paused must not take one old answer as final.
    """
    looks = count(1)
    while True:
        given = look()
        seen = await given if inspect.isawaitable(given) else given
        if until(seen) or next(looks) == times:
            return seen
        await asyncio.sleep(every)


async def try_until_it_works(
    attempt: Callable[[], Awaitable[_T]],
    may_pass: Callable[[Exception], object],
    *,
    every: float = 0.1,
    times: int | None = None,
) -> _T:
    """Raise the first error that cannot pass, or else the last of `times` attempts."""
    attempts = count(1)
    while True:
        try:
            return await attempt()
        except Exception as error:
            if not may_pass(error) or next(attempts) == times:
                raise
        await asyncio.sleep(every)


def poll_blocking(
    look: Callable[[], _T], *, every: float = 0.1, seconds: float | None = None
) -> _T:
    """With no event loop: return the first true thing seen, or else the last after `seconds`."""
    began = time.monotonic()
    while not (seen := look()) and (seconds is None or time.monotonic() - began < seconds):
        time.sleep(every)
    return seen

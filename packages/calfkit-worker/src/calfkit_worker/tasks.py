"""Concurrent work that does not outlive whoever started it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from calfkit_core.exceptions import MeshUnavailableError

_AT_ONCE = 200
_T = TypeVar("_T")


class Tasks:
    """Background tasks that end together. `on_error` hears of any that raises."""

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._done)

    async def wait(self, timeout: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    async def cancel(self) -> None:
        """User code can ignore a cancel, so this waits only for a second."""
        for task in self._tasks:
            task.cancel()
        await self.wait(1)

    def _done(self, task: "asyncio.Task[Any]") -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)


class SharedWork:
    """Work that all who ask at one time share. Each waits for a round that began after it asked."""

    def __init__(self, work: Callable[[], Awaitable[None]]) -> None:
        self._work = work
        self._lock = asyncio.Lock()
        self._begun = 0
        self._finished = 0

    async def run(self) -> None:
        asked_after = self._begun
        async with self._lock:
            if self._finished <= asked_after:
                self._begun += 1
                await self._work()
                self._finished = self._begun


async def every(seconds: float, work: Callable[[], Awaitable[object]]) -> None:
    """Repeat this until cancelled. A broker that is away is the transport's to report."""
    while True:
        await asyncio.sleep(seconds)
        with suppress(MeshUnavailableError):
            await work()


async def all_of(work: list[Coroutine[Any, Any, Any]]) -> None:
    """Run these at once, in order of starting. If one raises, none is left running."""
    if len(work) == 1:
        await work[0]
        return
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        unfinished = [task for task in tasks if task.cancel()]
        if unfinished:
            await asyncio.wait(unfinished)
        for task in tasks:
            if not task.cancelled():
                task.exception()


async def for_each(items: Iterable[_T], do: Callable[[_T], Coroutine[Any, Any, Any]]) -> None:
    """Work through any number of items, a batch at a time."""
    listed = list(items)
    for start in range(0, len(listed), _AT_ONCE):
        await all_of(list(map(do, listed[start : start + _AT_ONCE])))

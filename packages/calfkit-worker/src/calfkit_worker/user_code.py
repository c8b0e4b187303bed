"""Calling a function that a user wrote, whether it is sync or async."""

import asyncio
import inspect
import math
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import dropwhile
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread

from calfkit_core.faults import ErrorReport
from calfkit_core.limits import MAX_SPARE_THREADS
from calfkit_core.logs import get_logger, printable

logger = get_logger("worker")

_LOGGED_FRAMES = 20
_PLUMBING = ("calfkit_", "anyio.", "pydantic_ai.")

_threads: ContextVar["Threads"] = ContextVar("calfkit_threads")


class Threads:
    """Bounds the threads of each of a node's sync functions, with those that a cancel left."""

    def __init__(self, max_workers: int) -> None:
        self._most = max_workers + MAX_SPARE_THREADS
        self._free = WeakValueDictionary[tuple[int, ...], asyncio.Semaphore]()

    def use(self) -> None:
        """Have `call_user` keep to these bounds, from here on in this task."""
        _threads.set(self)

    def free_for(self, function: Callable[..., Any]) -> asyncio.Semaphore:
        # A method is a new object each time that it is looked up.
        parts = [function.__func__, function.__self__] if inspect.ismethod(function) else [function]
        return self._free.setdefault(tuple(map(id, parts)), asyncio.Semaphore(self._most))


async def call_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. A sync one runs in a thread, which a cancel leaves running."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    free = (_threads.get(None) or Threads(1)).free_for(function)
    if free.locked():
        name = getattr(function, "__qualname__", type(function).__name__)
        logger.warning(
            "%s waits for a thread. Timeouts or cancels have left all of its own running.", name
        )
    result = await _in_thread(partial(function, *args, **kwargs), free)
    return await result if inspect.isawaitable(result) else result


async def _in_thread(call: Callable[[], Any], free: asyncio.Semaphore) -> Any:
    """A thread keeps its place until it ends. With anyio's limiter, a cancel would free it."""
    loop, claim = asyncio.get_running_loop(), threading.Lock()

    def run() -> Any:
        if not claim.acquire(blocking=False):
            return None
        try:
            return call()
        finally:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(free.release)

    await free.acquire()
    try:
        unlimited = anyio.CapacityLimiter(math.inf)
        return await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=unlimited)
    finally:
        if claim.acquire(blocking=False):  # It was cancelled before the thread took it up.
            free.release()


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` can be called with this many positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions do not tell their signature.
        pass
    return True


def is_failure(error: BaseException) -> bool:
    """Whether user code failed, rather than being told to stop.

    `sys.exit()` in a tool is a failure, and so is awaiting a task that something else cancelled.
    """
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is not None and not task.cancelling()
    return not isinstance(error, KeyboardInterrupt | GeneratorExit)


def log_failure(what: str, error: BaseException, report: ErrorReport) -> None:
    # Not `exc_info`, which would print the message with the secrets that the report leaves out.
    frames = list(traceback.walk_tb(error.__traceback__))
    own = list(dropwhile(_is_plumbing, frames)) or frames
    lines = "".join(traceback.StackSummary.extract(iter(own[-_LOGGED_FRAMES:])).format()).rstrip()
    logger.warning("%s: %s: %s\n%s", what, type(error).__name__, printable(report.message), lines)


def _is_plumbing(step: tuple[FrameType, int]) -> bool:
    return str(step[0].f_globals.get("__name__")).startswith(_PLUMBING)

"""Calling a function that a user wrote, whether it is sync or async."""

import asyncio
import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
import anyio.to_thread


async def call_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. A sync one runs in a thread, which a cancel leaves running."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await anyio.to_thread.run_sync(
        partial(function, *args, **kwargs),
        abandon_on_cancel=True,
        limiter=anyio.CapacityLimiter(math.inf),  # `max_workers` is the only limit.
    )
    return await result if inspect.isawaitable(result) else result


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

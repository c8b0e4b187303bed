"""Calling a function that a user wrote, whether it is sync or async."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable
from functools import partial
from itertools import dropwhile
from types import FrameType
from typing import Any

import anyio
import anyio.to_thread

from calfkit_core.faults import ErrorReport
from calfkit_core.logs import get_logger, printable

logger = get_logger("worker")

_LOGGED_FRAMES = 20
_PLUMBING = ("calfkit_", "anyio.", "pydantic_ai.")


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


def log_failure(what: str, error: BaseException, report: ErrorReport) -> None:
    # Not `exc_info`, which would print the message with the secrets that the report leaves out.
    frames = list(traceback.walk_tb(error.__traceback__))
    own = list(dropwhile(_is_plumbing, frames)) or frames
    lines = "".join(traceback.StackSummary.extract(iter(own[-_LOGGED_FRAMES:])).format()).rstrip()
    logger.warning("%s: %s: %s\n%s", what, type(error).__name__, printable(report.message), lines)


def _is_plumbing(step: tuple[FrameType, int]) -> bool:
    return str(step[0].f_globals.get("__name__")).startswith(_PLUMBING)

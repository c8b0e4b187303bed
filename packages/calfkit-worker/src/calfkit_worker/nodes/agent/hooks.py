"""The functions of a user's that an agent calls during a turn."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from calfkit_core.content.history import History
from calfkit_worker.contract.context import SeamContext
from calfkit_worker.nodes.tool.run_contexts import RunContexts, takes_run_context
from calfkit_worker.nodes.tool.signature import name_of
from calfkit_worker.user_code import accepts, call_user


class Hook:
    """A function of `(value)` or `(ctx, value)`, as pydantic-ai has them."""

    def __init__(self, function: Callable[..., Any], what: str, argument: str) -> None:
        is_function = callable(function)
        takes_ctx = is_function and (takes_run_context(function) or not accepts(function, 1))
        if not (is_function and accepts(function, 1 + takes_ctx)):
            raise TypeError(
                f"{what} is a function of ({argument}) or (ctx, {argument}), not {function!r:.80}."
            )
        self.name = name_of(function)
        self._function = function
        self._contexts = RunContexts(function) if takes_ctx else None

    async def __call__(self, ctx: SeamContext, value: Any, **known: Any) -> Any:
        """`known` goes into the function's `RunContext`."""
        if self._contexts is None:
            return await call_user(self._function, value)
        with self._contexts.open(ctx, **known) as run_ctx:
            return await call_user(self._function, run_ctx, value)


class HistoryProcessors:
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        if not isinstance(functions, Iterable):
            raise TypeError(f"Put history_processors in a list: [{functions!r:.80}].")
        self._hooks = [Hook(function, "A history processor", "messages") for function in functions]

    async def apply(self, ctx: SeamContext) -> History | None:
        """Return the history that the model is to see, if it may differ from the run's."""
        if not self._hooks:
            return None
        messages = list(History(ctx.state.message_history))  # Copies, which they may change.
        metadata = {} if ctx.state.metadata is None else ctx.state.metadata
        for hook in self._hooks:
            result = await hook(ctx, messages, messages=messages, metadata=metadata)
            if not (isinstance(result, list | tuple | History) and result):
                raise TypeError(
                    f"The history processor {hook.name} must return a list of at least one "
                    f"message, not {result!r:.40}."
                )
            messages = list(result)
        if metadata:  # A conversation keeps it, so a summary need not be made again.
            ctx.state.metadata = metadata
        return History(messages)


class Instructions:
    """Gets a seam's context, unless it asks for a `RunContext`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._takes_ctx = bool(inspect.signature(function).parameters)
        if self._takes_ctx and not accepts(function, 1):
            raise TypeError(f"To give instructions, {self._name} must take () or (ctx).")
        self._contexts = RunContexts(function) if takes_run_context(function) else None

    async def text(self, ctx: SeamContext) -> str | None:
        if self._contexts is None:
            text = await call_user(self._function, *[ctx] * self._takes_ctx)
        else:
            with self._contexts.open(ctx) as run_ctx:
                text = await call_user(self._function, run_ctx)
        if not isinstance(text, str | None):
            raise TypeError(
                f"{self._name} must return a string or None, not {type(text).__name__}."
            )
        return text

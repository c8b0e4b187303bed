"""Instructions that an agent computes for each turn."""

import inspect
from collections.abc import Callable
from typing import Any

from calfkit_worker.contract.context import SeamContext
from calfkit_worker.user_code import accepts, call_user


class Instructions:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._takes_ctx = bool(inspect.signature(function).parameters)
        if self._takes_ctx and not accepts(function, 1):
            raise TypeError(f"To give instructions, {self._name} must take () or (ctx).")

    async def text(self, ctx: SeamContext) -> str | None:
        text = await call_user(self._function, *[ctx] * self._takes_ctx)
        if not isinstance(text, str | None):
            raise TypeError(
                f"{self._name} must return a string or None, not {type(text).__name__}."
            )
        return text

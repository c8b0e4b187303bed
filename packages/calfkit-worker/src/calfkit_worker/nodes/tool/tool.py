"""A tool, as a user declares it."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Generic, overload

from typing_extensions import ParamSpec, TypeVar

from calfkit_core.limits import check_tool_name
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.nodes.tool.function import FunctionTool
from calfkit_worker.nodes.tool.signature import describe

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)


class ToolNodeDef(BaseNodeDef, Generic[P, R]):
    """What `@agent_tool` makes. It can still be called as its function."""

    def __init__(
        self,
        func: Callable[P, R],
        *,
        name: str | None = None,
        timeout: float | None = None,
        parallel: bool = False,
        repeat_safe: bool = True,
        history: bool = False,
    ) -> None:
        if not callable(func):
            raise TypeError(f"A tool is a function, not {func!r:.80}. To name it, use name=.")
        name = str(getattr(func, "__name__", "<lambda>")) if name is None else name
        if name == "<lambda>":
            raise ValueError(f"{func!r:.80} has no name of its own. Give it one with name=.")
        tool = describe(func, check_tool_name(name))
        super().__init__(name, None, f"tool.{name}.output", tool.description)
        update_wrapper(self, func, updated=())
        self._func = func
        node = FunctionTool(
            self, tool, timeout=timeout, parallel=parallel, repeat_safe=repeat_safe, history=history
        )
        self._define(node)
        self.subscribe_topics = [node.topics.input]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._func(*args, **kwargs)


@overload
def agent_tool(
    func: Callable[P, R],
    *,
    name: str | None = None,
    timeout: float | None = None,
    parallel: bool = False,
    repeat_safe: bool = True,
    history: bool = False,
) -> ToolNodeDef[P, R]: ...
@overload
def agent_tool(
    *,
    name: str | None = None,
    timeout: float | None = None,
    parallel: bool = False,
    repeat_safe: bool = True,
    history: bool = False,
) -> Callable[[Callable[P, R]], ToolNodeDef[P, R]]: ...
def agent_tool(func: Any = None, **options: Any) -> Any:
    """Turn a function into a tool node. Its signature and docstring are what the model sees.

    Args:
        name: The tool's identity. Default: the function's name.
        timeout: Seconds until the call fails as `DEADLINE_EXCEEDED`, even if nobody hosts it.
        parallel: Let one run's calls overlap. Default: they run in the model's order.
        repeat_safe: If false, a call that a crash cut short fails as `DELIVERY_INTERRUPTED`
            instead of running again.
        history: Send the conversation with each call, as `ctx.messages`.
    """
    if func is None:
        return lambda func: ToolNodeDef(func, **options)
    return ToolNodeDef(func, **options)

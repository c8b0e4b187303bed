"""A tool, as a user declares it."""

from collections import Counter
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Generic, overload

from pydantic_ai import RunContext, Tool
from pydantic_ai.tools import ToolAnnotations
from pydantic_ai.toolsets import AbstractToolset
from typing_extensions import ParamSpec, TypeVar

from calfkit_core.limits import check_tool_name
from calfkit_core.retry import Retry
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.nodes.tool.context import ToolContext
from calfkit_worker.nodes.tool.function import FunctionTool
from calfkit_worker.nodes.tool.host import hints_allow_repeat
from calfkit_worker.nodes.tool.library_tools import adopt, tools_in
from calfkit_worker.nodes.tool.run_contexts import RunContexts
from calfkit_worker.nodes.tool.signature import describe

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)


class ToolNodeDef(BaseNodeDef, Generic[P, R]):
    """What `@agent_tool` makes. It can still be called as its function."""

    def __init__(
        self,
        func: Callable[P, R] | Tool[Any],
        *,
        name: str | None = None,
        timeout: float | None = None,
        parallel: bool = False,
        repeat_safe: bool | None = None,
        history: bool = False,
        retry: Retry | None = None,
    ) -> None:
        function: Any
        if isinstance(func, Tool):
            name = check_tool_name(func.name if name is None else name)
            function, tool = func.function, adopt(func)
        else:
            name = _name_for(func, name)
            function, tool = func, describe(func, name)
        super().__init__(name, None, f"tool.{name}.output", tool.description)
        update_wrapper(self, function, updated=())
        self._func: Callable[P, R] = function
        self._requires_approval = tool.requires_approval
        unannotated = RunContext if isinstance(func, Tool) else ToolContext
        contexts = RunContexts(function, unannotated) if tool.takes_ctx else None
        if repeat_safe is None:
            hints = tool.annotations or ToolAnnotations()
            repeat_safe = hints_allow_repeat(idempotent=hints.idempotent, read_only=hints.read_only)
        node = FunctionTool(
            self,
            tool,
            contexts,
            timeout=timeout,
            parallel=parallel,
            repeat_safe=repeat_safe,
            history=history,
            retry=retry,
        )
        self._define(node)
        self.subscribe_topics = [node.topics.input]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._requires_approval:
            raise TypeError(
                f"{self.name!r} requires approval, so only an agent can call it. In a test, call "
                "the function that the Tool was made from."
            )
        return self._func(*args, **kwargs)


def _name_for(func: object, name: str | None) -> str:
    if isinstance(func, AbstractToolset):
        raise TypeError("A toolset holds many tools. Give it to agent_tools().")
    if not callable(func):
        raise TypeError(f"A tool is a function, not {func!r:.80}. To name it, use name=.")
    name = str(getattr(func, "__name__", "<lambda>")) if name is None else name
    if name == "<lambda>":
        raise ValueError(f"{func!r:.80} has no name of its own. Give it one with name=.")
    return check_tool_name(name)


@overload
def agent_tool(
    func: Callable[P, R] | Tool[Any],
    *,
    name: str | None = None,
    timeout: float | None = None,
    parallel: bool = False,
    repeat_safe: bool | None = None,
    history: bool = False,
    retry: Retry | None = None,
) -> ToolNodeDef[P, R]: ...
@overload
def agent_tool(
    *,
    name: str | None = None,
    timeout: float | None = None,
    parallel: bool = False,
    repeat_safe: bool | None = None,
    history: bool = False,
    retry: Retry | None = None,
) -> Callable[[Callable[P, R]], ToolNodeDef[P, R]]: ...
def agent_tool(func: Any = None, **options: Any) -> Any:
    """Turn a function, or a pydantic-ai `Tool`, into a tool node.

    The function's signature and docstring are what the model sees.

    Args:
        name: The tool's identity. Default: the function's name.
        timeout: Seconds until the call fails as `DEADLINE_EXCEEDED`, even if nobody hosts it.
        parallel: Let one run's calls overlap. Default: they run in the model's order.
        repeat_safe: If false, a call that a crash cut short fails as `DELIVERY_INTERRUPTED`
            instead of running again. Default: true, unless a `Tool` says it is not idempotent.
        history: Send the conversation with each call, as `ctx.messages`.
        retry: How to repeat a call that raises, unless with a `NodeFaultError` that is not
            `retryable`. Default: the call fails at once.
    """
    if func is None:
        return lambda func: ToolNodeDef(func, **options)
    return ToolNodeDef(func, **options)


def agent_tools(
    toolset: AbstractToolset[Any],
    *,
    timeout: float | None = None,
    parallel: bool = False,
    repeat_safe: bool | None = None,
    history: bool = False,
    retry: Retry | None = None,
) -> list[ToolNodeDef]:
    """Turn a pydantic-ai `FunctionToolset` into tool nodes, each with `agent_tool`'s options."""
    if not isinstance(toolset, AbstractToolset):
        raise TypeError(f"agent_tools() takes a FunctionToolset([...]), not {toolset!r:.80}.")
    tools = list(tools_in(toolset))
    for name, count in Counter(name for name, _ in tools).items():
        if count > 1:
            raise ValueError(f"The toolset has {count} tools named {name!r}. Rename or prefix one.")
    return [
        ToolNodeDef(
            tool,
            name=name,
            timeout=timeout,
            parallel=parallel,
            repeat_safe=repeat_safe,
            history=history,
            retry=retry,
        )
        for name, tool in tools
    ]

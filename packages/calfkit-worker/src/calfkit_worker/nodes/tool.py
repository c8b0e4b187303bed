"""Functions as nodes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import update_wrapper
from typing import Any, Generic, overload

from pydantic import ValidationError
from pydantic_ai import BinaryContent, ModelRetry, RunContext, RunUsage
from pydantic_ai.exceptions import ToolFailed
from pydantic_core import to_json
from typing_extensions import ParamSpec, TypeVar

from calfkit_client import tracing
from calfkit_core.exceptions import fault
from calfkit_core.faults import FaultTypes
from calfkit_core.limits import check_seconds, check_tool_name
from calfkit_core.parts import FilePart, explain, invalid_call_part, retry_text_part, to_parts
from calfkit_core.rows import ToolBinding
from calfkit_core.wire import ToolCallRef
from calfkit_worker.nodes.context import SeamContext
from calfkit_worker.nodes.node import Announce, BaseNodeDef
from calfkit_worker.nodes.signature import describe

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)


@dataclass(kw_only=True, repr=False)
class ToolContext(RunContext[dict[str, Any]]):
    """A tool's optional first parameter, which the model does not see.

    `idempotency_key` is the same on every delivery of one call. `messages` is empty unless the
    tool has `history=True`. Every field has a default, so a test can make one.
    """

    deps: Mapping[str, Any] = field(default_factory=dict)  # type: ignore[assignment]
    model: Any = None
    usage: RunUsage = field(default_factory=RunUsage)
    resources: Mapping[str, Any] = field(default_factory=dict)
    correlation_id: str = ""
    agent_name: str | None = None
    idempotency_key: str = ""


class ToolHost(BaseNodeDef):
    """A node whose calls name a tool and its arguments."""

    _is_leaf = True

    def _span(self) -> tuple[str, dict[str, str], tracing.SpanKind]:
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": self.node_id}
        return f"execute_tool {self.node_id}", attributes, tracing.SpanKind.CONSUMER

    def _payload(self, body: Any) -> ToolCallRef:
        if isinstance(body, dict) and not {"name", "args"} <= body.keys():
            body = {"name": self.node_id, "args": body}  # A custom node may send bare arguments.
        try:
            return ToolCallRef.model_validate(body)
        except ValidationError as error:
            message = f"The body of a call to a tool is its arguments: {explain(error)}"
            raise fault(FaultTypes.DELIVERY_REJECTED, message) from None


class ToolNodeDef(ToolHost, Generic[P, R]):
    """What `@agent_tool` makes. It can still be called as its function."""

    _kind = "tool"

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
        self.subscribe_topics = [self._topics.input]
        update_wrapper(self, func, updated=())
        self._func = func
        self._schema = tool.function_schema
        self._parallel = parallel
        self._repeat_safe = repeat_safe
        self._binding = ToolBinding(
            name=name,
            description=tool.description,
            parameters_schema=tool.tool_def.parameters_json_schema,
            topic=self._topics.input,
            timeout=check_seconds("timeout", timeout),
            history=history,
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._func(*args, **kwargs)

    @asynccontextmanager
    async def _hosted(self, announce: Announce) -> AsyncIterator[None]:
        announce([self._binding])
        yield

    def _validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Return the function's arguments, or raise a `ValueError` that is fit for the model."""
        try:
            validated: dict[str, Any] = self._schema.validator.validate_json(to_json(args))
        except ValidationError as error:
            raise ValueError(explain(error)) from None
        return validated

    async def _body(self, ctx: SeamContext) -> Any:
        call: ToolCallRef = ctx.payload
        try:
            arguments = self._validate(call.args)
        except ValueError as error:
            return invalid_call_part(f"The arguments are not valid: {error}")
        tool_ctx: Any = self._schema.takes_ctx and _tool_context(ctx, call)
        # An agent times its calls from their sending. A custom node does not know the timeout.
        limit = asyncio.timeout(self._binding.timeout)
        try:
            async with limit:
                return _with_files(await self._schema.call(arguments, tool_ctx))
        except (ModelRetry, ToolFailed) as error:
            return retry_text_part(error.message)
        except TimeoutError:
            if not limit.expired():
                raise
            message = f"{self.node_id!r} ran past its timeout of {self._binding.timeout:g} s."
            raise fault(FaultTypes.DEADLINE_EXCEEDED, message) from None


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


def _with_files(result: Any) -> Any:
    """Turn a file, or a list with files in it, into parts. JSON holds anything else."""
    items = result if isinstance(result, list | tuple) else [result]
    if not any(isinstance(item, BinaryContent | FilePart) for item in items):
        return result
    own = (
        FilePart(i.media_type, data=i.data) if isinstance(i, BinaryContent) else i for i in items
    )
    return [part for item in own for part in to_parts(item)]


def _tool_context(ctx: SeamContext, call: ToolCallRef) -> ToolContext:
    return ToolContext(
        deps=ctx.deps,
        messages=list(ctx.state.message_history),
        tool_name=call.name,
        tool_call_id=call.tool_call_id,
        retry=call.retry,
        run_id=ctx.correlation_id,
        resources=ctx.resources,
        correlation_id=ctx.correlation_id,
        agent_name=ctx.emitter_node_id,
        idempotency_key=ctx.idempotency_key,
    )

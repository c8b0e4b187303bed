"""What a tool is told of its call."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import RunContext, RunUsage

from calfkit_core.formats.wire import ToolCallRef
from calfkit_worker.contract.context import SeamContext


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


def tool_context(ctx: SeamContext, call: ToolCallRef) -> ToolContext:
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

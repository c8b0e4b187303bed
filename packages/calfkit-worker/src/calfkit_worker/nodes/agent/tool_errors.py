"""Showing a model that its call failed."""

from collections.abc import Callable
from typing import Any, TypeAlias

from pydantic_ai.messages import ToolCallPart

from calfkit_core.content.parts import TextPart, retry_text_part
from calfkit_core.faults import ErrorReport, render_fault_for_model
from calfkit_core.values import json_value
from calfkit_worker.contract.context import SeamContext, ToolCallResult

ToolCall: TypeAlias = ToolCallPart
"""A model's call, with `tool_name`, `args` and `tool_call_id`. The class is pydantic-ai's."""


class AgentSeamContext(SeamContext):
    """The context of an agent's seams."""

    @property
    def tool_call(self) -> ToolCall | None:
        """The model's call that failed, during `on_tool_error` and `on_callee_error`."""
        if not isinstance(self.failing_call, ToolCallResult):
            return None
        call = self.failing_call.call
        return ToolCall(call.name, json_value(call.args), call.tool_call_id or "")


ToolErrorHandler: TypeAlias = Callable[[ToolCall, AgentSeamContext, ErrorReport], Any]
"""An `on_tool_error` seam, plain or async."""


def surface_to_model() -> ToolErrorHandler:
    """Make an `on_tool_error` handler that shows the model every failure, and lets it go on."""

    def surface(tool_call: ToolCall, ctx: AgentSeamContext, report: ErrorReport) -> TextPart:
        return retry_text_part(render_fault_for_model(report))

    return surface

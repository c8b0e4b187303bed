"""Step events."""

from calfkit_core.formats.run_events import (
    AgentMessageEvent,
    AgentThinkingEvent,
    HandoffEvent,
    ToolCallEvent,
    ToolResultEvent,
)

__all__ = [
    "AgentMessageEvent",
    "AgentThinkingEvent",
    "HandoffEvent",
    "ToolCallEvent",
    "ToolResultEvent",
]

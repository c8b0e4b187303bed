"""The vocabulary that models and coding agents share."""

from calfkit_core.events import (
    Allow,
    ChatRequest,
    Deny,
    ErrorEvent,
    GateEvent,
    Message,
    PermissionOption,
    PermissionRequest,
    TextChunk,
    TextRequest,
    ToolCall,
    ToolCallSpec,
    ToolResult,
    ToolSpec,
    TurnEnd,
    Usage,
)

__all__ = [
    "Allow",
    "ChatRequest",
    "Deny",
    "ErrorEvent",
    "GateEvent",
    "Message",
    "PermissionOption",
    "PermissionRequest",
    "TextChunk",
    "TextRequest",
    "ToolCall",
    "ToolCallSpec",
    "ToolResult",
    "ToolSpec",
    "TurnEnd",
    "Usage",
]

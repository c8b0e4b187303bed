"""Calling agents and following their runs."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_client.client import Client
    from calfkit_client.control.approvals import PendingApproval
    from calfkit_client.control.directory import AgentInfo, ToolboxInfo, ToolNodeInfo
    from calfkit_client.index.run_info import RunInfo
    from calfkit_client.runs.event_stream import EventStream
    from calfkit_client.runs.gateway import AgentGateway, Conversation, Dispatch
    from calfkit_client.runs.handles import InvocationHandle
    from calfkit_client.runs.results import InvocationResult
    from calfkit_core.formats.run_events import (
        AgentMessageEvent,
        HandoffEvent,
        ProgressEvent,
        RunCompleted,
        RunEvent,
        RunFailed,
        ToolCallEvent,
        ToolResultEvent,
    )
    from calfkit_core.limits import DEFAULT_FIREHOSE_BUFFER_SIZE, DEFAULT_MAX_MESSAGE_BYTES
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_client.control.approvals": "PendingApproval",
            "calfkit_client.client": "Client",
            "calfkit_client.control.directory": "AgentInfo ToolboxInfo ToolNodeInfo",
            "calfkit_client.index.run_info": "RunInfo",
            "calfkit_client.runs.event_stream": "EventStream",
            "calfkit_client.runs.gateway": "AgentGateway Conversation Dispatch",
            "calfkit_client.runs.handles": "InvocationHandle",
            "calfkit_client.runs.results": "InvocationResult",
            "calfkit_core.limits": "DEFAULT_FIREHOSE_BUFFER_SIZE DEFAULT_MAX_MESSAGE_BYTES",
            "calfkit_core.formats.run_events": (
                "AgentMessageEvent HandoffEvent ProgressEvent RunCompleted RunEvent RunFailed "
                "ToolCallEvent ToolResultEvent"
            ),
        },
    )

__all__ = [
    "DEFAULT_FIREHOSE_BUFFER_SIZE",
    "DEFAULT_MAX_MESSAGE_BYTES",
    "AgentGateway",
    "AgentInfo",
    "AgentMessageEvent",
    "Client",
    "Conversation",
    "Dispatch",
    "EventStream",
    "HandoffEvent",
    "InvocationHandle",
    "InvocationResult",
    "PendingApproval",
    "ProgressEvent",
    "RunCompleted",
    "RunEvent",
    "RunFailed",
    "RunInfo",
    "ToolCallEvent",
    "ToolNodeInfo",
    "ToolResultEvent",
    "ToolboxInfo",
]

"""Calling agents and following their runs."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_client.approvals import PendingApproval
    from calfkit_client.client import Client
    from calfkit_client.directory import AgentInfo, ToolboxInfo, ToolNodeInfo
    from calfkit_client.firehose import EventStream
    from calfkit_client.gateway import AgentGateway, Dispatch
    from calfkit_client.handles import InvocationHandle
    from calfkit_client.results import InvocationResult
    from calfkit_core.limits import DEFAULT_FIREHOSE_BUFFER_SIZE, DEFAULT_MAX_MESSAGE_BYTES
    from calfkit_core.run_events import (
        AgentMessageEvent,
        HandoffEvent,
        ProgressEvent,
        RunCompleted,
        RunEvent,
        RunFailed,
        ToolCallEvent,
        ToolResultEvent,
    )
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_client.approvals": "PendingApproval",
            "calfkit_client.client": "Client",
            "calfkit_client.directory": "AgentInfo ToolboxInfo ToolNodeInfo",
            "calfkit_client.firehose": "EventStream",
            "calfkit_client.gateway": "AgentGateway Dispatch",
            "calfkit_client.handles": "InvocationHandle",
            "calfkit_client.results": "InvocationResult",
            "calfkit_core.limits": "DEFAULT_FIREHOSE_BUFFER_SIZE DEFAULT_MAX_MESSAGE_BYTES",
            "calfkit_core.run_events": (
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
    "ToolCallEvent",
    "ToolNodeInfo",
    "ToolResultEvent",
    "ToolboxInfo",
]

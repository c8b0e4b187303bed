"""State, parts, actions and contexts."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_core.faults import FrameRef
    from calfkit_core.history import History
    from calfkit_core.parts import ContentPart, DataPart, FilePart, TextPart, ToolCallPart
    from calfkit_core.rows import ToolBinding
    from calfkit_core.state import State
    from calfkit_core.wire import Envelope, ToolCallRef
    from calfkit_worker.nodes.actions import Call, Next, ReturnCall, TailCall
    from calfkit_worker.nodes.consumer import ConsumerContext
    from calfkit_worker.nodes.context import CalleeResult
    from calfkit_worker.nodes.tool import ToolContext
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_core.faults": "FrameRef",
            "calfkit_core.history": "History",
            "calfkit_core.parts": "ContentPart DataPart FilePart TextPart ToolCallPart",
            "calfkit_core.rows": "ToolBinding",
            "calfkit_core.state": "State",
            "calfkit_core.wire": "Envelope ToolCallRef",
            "calfkit_worker.nodes.actions": "Call Next ReturnCall TailCall",
            "calfkit_worker.nodes.consumer": "ConsumerContext",
            "calfkit_worker.nodes.context": "CalleeResult",
            "calfkit_worker.nodes.tool": "ToolContext",
        },
    )

__all__ = [
    "Call",
    "CalleeResult",
    "ConsumerContext",
    "ContentPart",
    "DataPart",
    "Envelope",
    "FilePart",
    "FrameRef",
    "History",
    "Next",
    "ReturnCall",
    "State",
    "TailCall",
    "TextPart",
    "ToolBinding",
    "ToolCallPart",
    "ToolCallRef",
    "ToolContext",
]

"""State, parts, actions and contexts."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_core.content.history import History
    from calfkit_core.content.parts import ContentPart, DataPart, FilePart, TextPart, ToolCallPart
    from calfkit_core.content.state import State
    from calfkit_core.faults import FrameRef
    from calfkit_core.formats.rows import ToolBinding
    from calfkit_core.formats.wire import Envelope, ToolCallRef
    from calfkit_worker.contract.actions import Call, Next, ReturnCall, TailCall
    from calfkit_worker.contract.context import CalleeResult
    from calfkit_worker.nodes.consumer import ConsumerContext
    from calfkit_worker.nodes.tool.context import ToolContext
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_core.faults": "FrameRef",
            "calfkit_core.content.history": "History",
            "calfkit_core.content.parts": "ContentPart DataPart FilePart TextPart ToolCallPart",
            "calfkit_core.formats.rows": "ToolBinding",
            "calfkit_core.content.state": "State",
            "calfkit_core.formats.wire": "Envelope ToolCallRef",
            "calfkit_worker.contract.actions": "Call Next ReturnCall TailCall",
            "calfkit_worker.nodes.consumer": "ConsumerContext",
            "calfkit_worker.contract.context": "CalleeResult",
            "calfkit_worker.nodes.tool.context": "ToolContext",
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

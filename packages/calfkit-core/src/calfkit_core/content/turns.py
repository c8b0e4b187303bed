"""The one translation of a pydantic-ai model turn into backend events.

Agents and model backends both use it. It reads pydantic-ai's objects by their `*_kind` fields,
because core does not import pydantic-ai.
"""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from calfkit_core.content import transcript
from calfkit_core.content.transcript import RawMessage
from calfkit_core.events import TextChunk, ToolCall, TurnEnd, Usage

if TYPE_CHECKING:
    from pydantic_ai.models import StreamedResponse

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_call": "tool_use"}


async def text_chunks(stream: "StreamedResponse") -> AsyncIterator[TextChunk]:
    """Read a stream to its end. Afterwards `stream.get()` is the whole response."""
    async for event in stream:
        if event.event_kind == "part_start" and event.part.part_kind == "text":
            text = event.part.content
        elif event.event_kind == "part_delta" and event.delta.part_delta_kind == "text":
            text = event.delta.content_delta
        else:
            continue
        if text:
            yield TextChunk(text)


def closing_events(response: RawMessage) -> tuple[list[ToolCall], TurnEnd]:
    """Return what follows a turn's text: the calls that it made, and its end."""
    [message] = transcript.to_messages(response)
    reason = response.get("finish_reason")
    if reason in (None, "stop") and message.tool_calls:
        reason = "tool_call"
    stop_reason = _STOP_REASONS.get(reason, reason) if reason else None
    calls = [ToolCall(call.id, call.name, call.args) for call in message.tool_calls]
    return calls, TurnEnd(message.content, stop_reason, message, usage_of(response))


def usage_of(response: RawMessage) -> Usage | None:
    usage = response.get("usage") or {}
    # pydantic-ai writes 0 for a count that the provider left out.
    read, written = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
    return Usage(read or None, written or None, read + written) if read or written else None

"""The backend events that end a model's turn."""

from collections.abc import Iterator
from dataclasses import replace

from calfkit_core.content import transcript
from calfkit_core.content.transcript import RawMessage
from calfkit_core.events import BackendEvent, TextChunk, ToolCall, TurnEnd, Usage
from calfkit_turns.endings import Ending
from calfkit_turns.stop_reasons import Stop


def closing_events(
    response: RawMessage, ending: Ending, usage: Usage | None, streamed: str
) -> Iterator[BackendEvent]:
    """Yield what follows the `streamed` text: any that was kept back, the calls, and the end."""
    [message] = transcript.to_messages(response)
    if ending.stop not in (Stop.ANSWER, Stop.CALLS, Stop.CUT_OFF):
        message = replace(message, tool_calls=())
    if message.content.startswith(streamed) and (rest := message.content[len(streamed) :]):
        yield TextChunk(rest)
    for call in message.tool_calls:
        yield ToolCall(call.id, call.name, call.args)
    failed = ending.stop is Stop.FAILED
    yield TurnEnd(message.content, ending.stop.value, None if failed else message, usage)

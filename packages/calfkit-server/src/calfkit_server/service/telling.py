"""Turns what a run reported into the events that one caller may see."""

from collections.abc import Iterator
from typing import Any

from calfkit_client.runs.answer_text import AnswerText
from calfkit_core import events as backend
from calfkit_core.content.files import words_of
from calfkit_core.faults import FaultTypes
from calfkit_core.formats.run_events import (
    HandoffEvent,
    ProgressEvent,
    StepEvent,
    ToolCallEvent,
    ToolResultEvent,
)
from calfkit_core.formats.wire import ReplyMessage
from calfkit_server.service import events
from calfkit_server.service.views import Viewer, answer_of

_CUT_SHORT = FaultTypes.MODEL_OUTPUT_CUT_OFF, FaultTypes.MODEL_REFUSED


class Teller:
    """Give it a run's steps from the first. The same steps give the same events on any server."""

    def __init__(self, viewer: Viewer) -> None:
        self._viewer = viewer
        self._text = AnswerText()

    def tell(self, said: StepEvent | ReplyMessage) -> Iterator[events.Event]:
        return self._end(said) if isinstance(said, ReplyMessage) else self._step(said)

    def _step(self, step: StepEvent) -> Iterator[events.Event]:
        if step.depth and not self._viewer.is_operator:
            return  # All that happens in a consult is part of a tool's result.
        where: dict[str, Any] = {"agent": step.emitter, "depth": step.depth}
        match step:
            case ToolCallEvent(tool_call_id=call_id, name=name):
                args = self._private(step.args)
                yield events.ToolCall(call_id=call_id, name=name, args=args, **where)
            case ToolResultEvent(tool_call_id=call_id, name=name, outcome=outcome):
                result = self._private(words_of(step.parts))
                yield events.ToolResult(
                    call_id=call_id, name=name, outcome=outcome, result=result, **where
                )
            case HandoffEvent():
                yield events.Handoff(target=step.target, reason=self._private(step.reason), **where)
            case ProgressEvent():
                yield from self._progress(step, where)

    def _end(self, reply: ReplyMessage) -> Iterator[events.Event]:
        ending = ending_of(reply, self._viewer)
        if isinstance(ending, events.Completed) and (text := self._text.finish(ending.text or "")):
            yield events.Text(text=text)
        yield ending

    def _progress(self, step: ProgressEvent, where: dict[str, Any]) -> Iterator[events.Event]:
        if text := self._text.feed(step):
            yield events.Text(text=text)
        if isinstance(retry := step.event, backend.RetryEvent):
            why = self._private(retry.reason)
            yield events.Retry(attempt=retry.attempt, delay=retry.delay, reason=why, **where)

    def _private(self, value: Any) -> Any:
        return value if self._viewer.is_operator else None


def ending_of(reply: ReplyMessage, viewer: Viewer) -> events.Ending:
    usage = reply.spent.usage if reply.spent else backend.Usage()
    if (report := reply.report) is None:
        answer = dict(answer_of(reply.parts))
        return events.Completed(**answer, agent=reply.emitter_node_id, usage=usage)
    is_cancelled = report.error_type == FaultTypes.RUN_CANCELLED
    # What a consulted peer had written is a tool's result.
    is_half_an_answer = report.error_type in _CUT_SHORT and len(report.frame_chain) <= 1
    return events.Failed(
        status="cancelled" if is_cancelled else "failed",
        error=viewer.fault(report),
        text=str(report.details.get("text") or "") if is_half_an_answer else None,
        usage=usage,
    )

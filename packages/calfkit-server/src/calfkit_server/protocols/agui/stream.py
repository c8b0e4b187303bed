"""Turns a run's events into AG-UI's, in an order that a strict client accepts."""

from collections.abc import Iterator

from ag_ui import core

from calfkit_core.events import Usage
from calfkit_core.ids import derive_id
from calfkit_core.values import json_text
from calfkit_server.protocols.agui.interrupts import interrupt_of
from calfkit_server.service import events
from calfkit_server.service.views import Approval

Events = Iterator[core.BaseEvent]


class Translator:
    """One request's stream. Its messages have the same ids in a retry, at any server."""

    def __init__(self, asked: core.RunAgentInput, run: str) -> None:
        self.is_finished = False
        self._asked = asked
        self._run = run
        self._open: str | None = None
        self._parent: str | None = None
        """The message that came just before the calls that follow."""
        self._to_skip = 0
        held = [each for each in asked.messages if isinstance(each, core.AssistantMessage)]
        self._held_text = {each.id: len(each.content or "") for each in held}
        """A client adds to a message that it has, as it does after a dropped connection."""
        self._calls = {(c.id, c.function.name) for each in held for c in each.tool_calls or ()}

    def translate(self, event: events.Event) -> Events:
        match event:
            case events.Text():
                yield from self._text(event)
            case events.ToolCall(depth=0):
                yield from self._call(event)
            case events.ToolResult(depth=0):
                yield from self._result(event)
            case events.Waiting(approvals=[_, *_]):
                interrupts = [self._interrupt(each, event.id) for each in event.approvals]
                yield from self._finish(core.RunFinishedInterruptOutcome(interrupts=interrupts))
            case events.Waiting() | events.Running() | events.Handoff() | events.Retry():
                value = event.model_dump(mode="json", exclude={"type", "approvals"})
                yield core.CustomEvent(name=f"calfkit.{event.type}", value=value)
            case events.Completed():
                for file in event.files:
                    yield core.CustomEvent(name="calfkit.file", value=file.model_dump())
                yield from self._finish(core.RunFinishedSuccessOutcome(), event.usage, event.output)
            # A client from before 1.0 would take this outcome for a success.
            case events.Failed(status="cancelled") if self._asked.protocol_version:
                yield from self._finish(core.RunFinishedCancelledOutcome(), event.usage)
            case events.Failed(error=error):
                yield from self.fail(error.type, error.message, event.usage)

    def fail(self, code: str, message: str, usage: Usage | None = None) -> Events:
        yield from self._close()
        self.is_finished = True
        yield core.RunErrorEvent(code=code, message=message, usage=_tokens(usage))

    def _text(self, event: events.Text) -> Events:
        text = event.text
        if self._open is None:
            # A new message needs no blank line to part it from the last.
            if not (text := text.removeprefix("\n\n")):
                return
            self._open = self._parent = self._id_of(event)
            self._to_skip = self._held_text.get(self._open, 0)
            yield core.TextMessageStartEvent(message_id=self._open, role="assistant")
        text, self._to_skip = text[self._to_skip :], max(self._to_skip - len(text), 0)
        if text:
            yield core.TextMessageContentEvent(message_id=self._open, delta=text)

    def _call(self, call: events.ToolCall) -> Events:
        yield from self._close()
        self._parent = self._parent or self._id_of(call)
        self._calls.add((call.call_id, call.name))
        yield core.ToolCallStartEvent(
            tool_call_id=call.call_id, tool_call_name=call.name, parent_message_id=self._parent
        )
        yield core.ToolCallArgsEvent(tool_call_id=call.call_id, delta=json_text(call.args or {}))
        yield core.ToolCallEndEvent(tool_call_id=call.call_id)

    def _result(self, result: events.ToolResult) -> Events:
        yield from self._close()
        self._parent = None
        # Even an empty one is sent, since a client takes a call with no result as its own to run.
        yield core.ToolCallResultEvent(
            message_id=self._id_of(result),
            tool_call_id=result.call_id,
            content=result.result or "",
            metadata={"outcome": result.outcome},
        )

    def _interrupt(self, approval: Approval, event_id: str) -> core.Interrupt:
        is_shown = (approval.tool_call_id, approval.tool) in self._calls
        return interrupt_of(approval, event_id, is_shown)

    def _finish(
        self, outcome: core.RunFinishedOutcome, usage: Usage | None = None, result: object = None
    ) -> Events:
        yield from self._close()
        self.is_finished = True
        yield core.RunFinishedEvent(
            thread_id=self._asked.thread_id,
            run_id=self._asked.run_id,
            outcome=outcome,
            result=result,
            usage=_tokens(usage),
        )

    def _close(self) -> Events:
        if self._open is not None:
            yield core.TextMessageEndEvent(message_id=self._open)
            self._open = None

    def _id_of(self, event: events.Event) -> str:
        return derive_id(self._run, event.id)


def _tokens(usage: Usage | None) -> list[core.TokenUsage] | None:
    if usage is None or usage == Usage():
        return None
    tokens = core.TokenUsage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        total_tokens=usage.total_tokens,
    )
    return [tokens]

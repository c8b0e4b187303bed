"""A backend, such as a coding agent, as a node."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic_ai.models import Model

from calfkit_core import events
from calfkit_core.budget import Budget, Pricing
from calfkit_core.content import transcript
from calfkit_core.content.history import History
from calfkit_core.content.parts import to_parts
from calfkit_core.content.state import copy_state
from calfkit_core.events import Allow, Backend, Deny, Message, PermissionRequest, StatefulBackend
from calfkit_core.exceptions import BackendTransportError
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.run_events import ToolCallEvent, ToolResultEvent
from calfkit_core.ids import new_id
from calfkit_core.permissions import approvals_through
from calfkit_core.values import json_text
from calfkit_turns.cost import Bill, itemised
from calfkit_turns.endings import Ending, ending_of
from calfkit_turns.stop_reasons import Stop
from calfkit_turns.storable import storable_event
from calfkit_worker.contract.context import SeamContext, StepState, step_of
from calfkit_worker.contract.node import Announce, Definition
from calfkit_worker.contract.triggers import TriggerRecord
from calfkit_worker.nodes.agent.agent_node import AgentNode
from calfkit_worker.nodes.consumer import ConsumerContext
from calfkit_worker.nodes.definition import BaseNodeDef, Seams
from calfkit_worker.nodes.model.faults import NoAnswerError, describe_failure
from calfkit_worker.nodes.model.files import as_text_only
from calfkit_worker.nodes.model.progress import ProgressSender
from calfkit_worker.nodes.model.view import View

_SPEAKERS = {"user": "user", "assistant": "you", "system": "instructions", "tool": "result"}


class BackendError(Exception):
    """A backend's turn ended with no answer."""

    def __init__(self, message: str, detail: dict[str, Any]) -> None:
        super().__init__(message)
        self.detail = detail


class BackendAgent(BaseNodeDef):
    """Hosts a backend as an agent. Each run is one turn of it.

    A backend that remembers its conversation is started afresh for each run. A turn may have
    acted on the world, so one that a crash cut short fails as `DELIVERY_INTERRUPTED`.
    """

    def __init__(
        self,
        name: str,
        *,
        backend: Backend,
        description: str | None = None,
        subscribe_topics: str | Iterable[str] | None = None,
        publish_topic: str | None = None,
        budget: Budget | None = None,
        pricing: Pricing | None = None,
        prompt_from: Callable[[TriggerRecord], Any] | None = None,
        ordered: bool = True,
        publish_as: Callable[[ConsumerContext[Any]], Any] | None = None,
        stream_held_text: bool = False,
        keep_conversations: float | None = None,
        before_node: Seams = None,
        after_node: Seams = None,
        on_node_error: Seams = None,
    ) -> None:
        super().__init__(name, subscribe_topics, publish_topic, description)
        if isinstance(backend, type) or not callable(getattr(backend, "invoke", None)):
            raise TypeError(f"{backend!r:.80} is not a backend. Pass one from calfkit.backends.")
        node = _BackendNode(
            self,
            backend,
            budget=budget,
            pricing=pricing,
            prompt_from=prompt_from,
            ordered=ordered,
            publish_as=publish_as,
            stream_held_text=stream_held_text,
            keep_conversations=keep_conversations,
        )
        self._define(
            node, before_node=before_node, after_node=after_node, on_node_error=on_node_error
        )


class _BackendNode(AgentNode):
    repeat_safe = False

    def __init__(self, definition: Definition, backend: Backend, **options: Any) -> None:
        model = getattr(backend, "model", None)
        super().__init__(definition, model=model, **options)
        self._backend = backend
        self._settings = model.settings or {} if isinstance(model, Model) else {}

    @asynccontextmanager
    async def hosted(self, announce: Announce) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            if not isinstance(self._backend, StatefulBackend):
                await stack.enter_async_context(_started(self._backend))
            announce([])
            yield

    def describe(self, error: BaseException) -> ErrorReport:
        match error:
            case BackendError():
                return describe_failure(
                    error, ending=ending_of(events.ErrorEvent("", error.detail))
                )
            case BackendTransportError():
                # A coding agent may have changed files before it died.
                retryable = not isinstance(self._backend, StatefulBackend)
                return describe_failure(error, ending=Ending(Stop.FAILED, retryable=retryable))
        return describe_failure(error)

    async def body(self, ctx: SeamContext) -> str:
        step = step_of(ctx)
        self._begin_turn(step)
        messages = History(as_text_only(View(self.name, ctx.state.message_history))).to_messages()
        if ctx.state.temp_instructions:
            messages.insert(0, Message("system", ctx.state.temp_instructions))

        async def ask(request: PermissionRequest, timeout: float | None) -> Allow | Deny:
            # A turn that runs again may ask something else, which an old decision must not answer.
            return await step.services.ask(step.call, replace(request, id=new_id()), timeout)

        with (
            approvals_through(ask, lambda: replace(ctx, state=copy_state(ctx.state))),
            ProgressSender(step, held=self.checks_answers) as progress,
        ):
            if isinstance(self._backend, StatefulBackend):
                async with _started(self._backend.fork()) as backend:
                    text = await self._turn(step, backend, _as_text(messages), progress)
            else:
                request = events.ChatRequest(tuple(messages))
                text = await self._turn(step, self._backend, request, progress)
        step.answer = self._say(ctx, transcript.answer(text, None))
        return text

    async def _turn(
        self,
        step: StepState,
        backend: Backend,
        request: events.BackendRequest,
        progress: ProgressSender,
    ) -> str:
        names: dict[str, str] = {}
        end = problem = None
        with itemised() as bills:
            async for given in backend.invoke(request):
                event = storable_event(given)
                if isinstance(event, events.TurnEnd):
                    bill = next((b for b in bills if b.usage == event.usage), Bill(event.usage))
                    end = event = replace(event, usage=self._meter.charge(step, bill))
                elif isinstance(event, events.ErrorEvent):
                    problem = event
                progress.send(event)
                _note_step(step, event, names)
        return self._answer(end, problem, step.withholds_text)

    def _answer(
        self, end: events.TurnEnd | None, problem: events.ErrorEvent | None, withholds_text: bool
    ) -> str:
        if end is None:
            if problem:
                raise BackendError(problem.message, problem.detail)
            raise BackendTransportError("The backend's events ended without a TurnEnd.")
        ending = ending_of(end)
        if problem and ending.fault_type and ending_of(problem).stop is ending.stop:
            ending = ending_of(problem)  # It has the provider's own words.
        elif problem and not ending.fault_type and (ending.stop is Stop.FAILED or not end.text):
            raise BackendError(problem.message, problem.detail)
        is_whole = ending.stop in (Stop.ANSWER, Stop.CALLS)
        if not (is_whole and (end.text or end.stop_reason in (None, "end_turn"))):
            raise NoAnswerError(ending, None if withholds_text else end.text, self._settings)
        return end.text


@asynccontextmanager
async def _started(backend: Backend) -> AsyncIterator[Backend]:
    try:
        await backend.start()
        yield backend
    finally:
        await backend.close()


def _as_text(messages: list[Message]) -> events.TextRequest:
    if len(messages) == 1:
        return events.TextRequest(messages[0].content)
    return events.TextRequest("\n\n".join(line for m in messages for line in _labelled(m)))


def _labelled(message: Message) -> Iterator[str]:
    if message.content:
        yield f"[{_SPEAKERS[message.role]}] {message.content}"
    for call in message.tool_calls:
        yield f"[you called {call.name}] {json_text(call.args)}"


def _note_step(step: StepState, event: events.BackendEvent, names: dict[str, str]) -> None:
    """Show a backend's own tool use as an agent's is shown."""
    match event:
        case events.ToolCall():
            names[event.id] = event.name
            step.note(ToolCallEvent, tool_call_id=event.id, name=event.name, args=event.args)
        case events.ToolResult(status="ok" | "error", content=content):
            outcome = "success" if event.status == "ok" else "failed"
            if outcome == "failed" and isinstance(content, dict) and "denied" in content:
                outcome, content = "denied", content["denied"]
            step.note(
                ToolResultEvent,
                tool_call_id=event.id,
                name=names.get(event.id, ""),
                parts=to_parts(content),
                outcome=outcome,
            )
    step.flush()

"""A run as a task, and its events as the task's updates."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from datetime import datetime
from typing import Any, TypeAlias

from a2a.types import (
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    TaskStatusUpdateEvent,
)

from calfkit_core.ids import derive_id
from calfkit_server.protocols.a2a.answers import asking
from calfkit_server.protocols.a2a.parts import parts_of
from calfkit_server.service import events
from calfkit_server.service.run import Run
from calfkit_server.service.views import RunState

Update: TypeAlias = TaskStatusUpdateEvent | TaskArtifactUpdateEvent

ENDED = {
    "completed": TaskState.TASK_STATE_COMPLETED,
    "failed": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}
_ANSWER = "answer"


def task_of(state: RunState) -> Task:
    """Its id is the one in the mesh, so that its owner can show it to an operator."""
    parts = parts_of(state)
    return Task(
        id=state.correlation_id,
        context_id=context_of(state),
        status=_status_of(state),
        artifacts=[_artifact(parts)] if parts else [],
        metadata=_metadata(state),
    )


def context_of(run: Run | RunState) -> str:
    return run.conversation or run.correlation_id


def task_state(state: RunState) -> TaskState:
    """Only an operator's view has approvals. To anyone else, a run that waits is working."""
    is_asking = bool(state.approvals)
    open_state = TaskState.TASK_STATE_INPUT_REQUIRED if is_asking else TaskState.TASK_STATE_WORKING
    return ENDED.get(state.status, open_state)


def changed_at(state: RunState) -> datetime:
    asked = (approval.requested_at for approval in state.approvals if approval.requested_at)
    return state.ended_at or max(asked, default=state.started_at)


async def pause_or_end(run: Run) -> RunState:
    """Wait until the run ends, or has a question for this caller."""
    async with aclosing(run.events()) as found:
        while True:
            state = _state_after(run, await anext(found))
            if state and task_state(state) != TaskState.TASK_STATE_WORKING:
                return state


async def updates(run: Run, shown: RunState, *, pauses: bool) -> AsyncGenerator[Update, None]:
    """Give what follows the state that was `shown`. With `pauses`, a question ends the stream.

    The text comes from its beginning, and the whole answer replaces it at the end.
    """
    ids: dict[str, Any] = {"task_id": run.correlation_id, "context_id": context_of(run)}
    has_text = False
    async with aclosing(run.events()) as found:
        async for event in found:
            if isinstance(event, events.Text):
                piece = _artifact([Part(text=event.text)])
                yield TaskArtifactUpdateEvent(artifact=piece, append=has_text, **ids)
                has_text = True
            state = _state_after(run, event)
            if state is None or not (state.status in ENDED or state.approvals != shown.approvals):
                continue
            if (parts := parts_of(state)) or (has_text and state.status == "completed"):
                whole = _artifact(parts or [Part(text="")])
                yield TaskArtifactUpdateEvent(artifact=whole, last_chunk=True, **ids)
            yield TaskStatusUpdateEvent(status=_status_of(state), metadata=_metadata(state), **ids)
            if pauses and state.approvals:
                return
            shown = state


def working(run: Run) -> RunState:
    """How a run stands before any of its events, even if it has ended since."""
    begun = {"status": "running", "ended_at": None, "error": None}
    return run.accepted().model_copy(update=begun)


def _state_after(run: Run, event: events.Event) -> RunState | None:
    match event:
        case events.Completed() | events.Failed():
            return run.ended(event)
        case events.Waiting():
            return working(run).model_copy(update={"approvals": event.approvals})
        case events.Running():
            return working(run)
    return None


def _status_of(state: RunState) -> TaskStatus:
    status = TaskStatus(state=task_state(state))
    status.timestamp.FromDatetime(changed_at(state))
    if state.error or state.approvals:
        message = Message(
            message_id=derive_id(state.correlation_id, *(each.id for each in state.approvals)),
            task_id=state.correlation_id,
            context_id=context_of(state),
            role=Role.ROLE_AGENT,
            parts=[Part(text=state.error.message)] if state.error else asking(state.approvals),
        )
        status.message.CopyFrom(message)
    return status


def _metadata(state: RunState) -> dict[str, Any]:
    usage = {name: figure for name, figure in asdict(state.usage).items() if figure is not None}
    facts = {"usage": usage, "error_type": state.error and state.error.type}
    return {name: fact for name, fact in facts.items() if fact}


def _artifact(parts: list[Part]) -> Artifact:
    return Artifact(artifact_id=_ANSWER, name=_ANSWER, parts=parts)

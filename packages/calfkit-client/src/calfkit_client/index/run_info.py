"""A run, as the index tells of it."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, TypeAlias

from calfkit_client.index.history import RunHistory
from calfkit_core.events import Usage

RunStatus: TypeAlias = Literal["running", "waiting", "completed", "failed", "cancelled"]


@dataclass(frozen=True, slots=True)
class RunInfo:
    """How a run stands. `agent` is the one that it began at, and `usage` is the total so far.

    `waiting_for` names all that a waiting run waits for, as in `("agent billing", "tool refund")`.
    """

    correlation_id: str
    agent: str
    conversation: str | None
    status: RunStatus
    started_at: datetime
    ended_at: datetime | None
    waiting_for: tuple[str, ...]
    error_type: str | None
    error_message: str | None
    usage: Usage


def info_of(run: RunHistory) -> RunInfo:
    last, waits = run.last, run.waiting_for()
    end = last.end
    # The start is stamped by its sender's clock, which may be ahead of the worker's.
    ended = max(last.timing.latest, run.start.at)
    return RunInfo(
        correlation_id=last.correlation_id,
        agent=run.start.agent,
        conversation=run.start.conversation,
        status=end.status if end else "waiting" if waits else "running",
        started_at=datetime.fromtimestamp(run.start.at, UTC),
        ended_at=datetime.fromtimestamp(ended, UTC) if end else None,
        waiting_for=waits,
        error_type=end.error_type if end else None,
        error_message=end.error_message if end else None,
        usage=run.spent().usage,
    )

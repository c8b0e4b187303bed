"""What a trace shows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from calfkit_client.index.history import ApprovalHistory, CallHistory
from calfkit_client.index.run_info import RunStatus
from calfkit_core.budget import Spend
from calfkit_core.events import Usage
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.run_rows import RunRow

Kind: TypeAlias = Literal[
    "agent", "turn", "step", "message", "call", "handoff", "approval", "gate",
    "retry", "queue", "sleep", "defer", "fault", "resume",
]  # fmt: skip


@dataclass(eq=False)
class Branch:
    """An agent's part in a run, or one of its steps. Times are seconds since the run began."""

    kind: Kind
    name: str
    at: float
    seconds: float | None = None
    args: Any = None
    text: str | None = None
    outcome: str | None = None
    usage: Usage | None = None
    attempts: int = 1
    by: str | None = None
    decided_at: str | None = None
    steps: "list[Branch]" = field(default_factory=list)
    source: RunRow | CallHistory | ApprovalHistory | None = field(default=None, repr=False)
    """What the index has of it. One that only streamed has none."""


@dataclass(frozen=True, kw_only=True)
class Trace:
    correlation_id: str
    status: RunStatus
    started: float
    seconds: float | None
    agents: list[Branch]
    spent: Spend | None
    output: str | None
    fault: ErrorReport | None
    prompt: str | None = None
    waiting_for: tuple[str, ...] = ()
    can_resume: bool = False


def descend(branches: Iterable[Branch]) -> Iterator[Branch]:
    for branch in branches:
        yield branch
        yield from descend(branch.steps)

"""A run's outline as spans that can be drawn to scale."""

import hashlib
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from calfkit_client.index.history import ApprovalHistory, CallHistory, RunHistory
from calfkit_client.timeline.tree import Branch, Kind
from calfkit_core.events import Usage
from calfkit_core.formats.run_rows import RunRow
from calfkit_core.formats.topics import NodeTopics
from calfkit_server.service.views import View

_OF_A_BODY = ("turn", "step", "retry", "queue", "sleep")
"""A step that is under way becomes one of these."""


class Span(View):
    id: str = Field(description="It stays the same as the run goes on.")
    kind: Kind | Literal["consult"]
    name: str
    start: float = Field(description="Seconds since the run began.")
    seconds: float | None = Field(description="Null while it is under way.")
    outcome: str | None
    attempts: int
    usage: Usage | None
    text: str | None = Field(description="An approval's id, or a short account of an error.")
    by: str | None = Field(description="Who decided an approval.")
    delay: float | None = Field(description="The wait after a failed attempt.")
    has_content: bool
    spans: "list[Span]"


def spans_of(run: RunHistory, branches: Sequence[Branch], cut_at: float | None) -> list[Span]:
    """What is still open ends at `cut_at`, when whatever it is part of ended."""
    spans = []
    for branch, following in zip(branches, [*branches[1:], None], strict=False):
        end = _end_of(run, branch, following)
        end = cut_at if end is None else end
        kind, name = _kind_and_name(branch)
        spans.append(
            Span(
                id=span_id(run, branch),
                kind=kind,
                name=name,
                start=round(branch.at, 6),
                seconds=None if end is None else round(max(end - branch.at, 0), 6),
                outcome=branch.outcome,
                attempts=branch.attempts,
                usage=branch.usage,
                text=branch.text,
                by=branch.by,
                delay=branch.args["delay"] if branch.kind == "retry" else None,
                has_content=has_content(branch),
                spans=spans_of(run, branch.steps, end),
            )
        )
    return spans


def span_id(run: RunHistory, branch: Branch) -> str:
    source, kind = branch.source, "step" if branch.kind in _OF_A_BODY else branch.kind
    if isinstance(source, RunRow):
        name = repr((source.frame_id, source.node, source.handoffs, source.attempt, source.step))
    else:
        name = source.id if source else ""
    return hashlib.blake2b(repr((run.start.agent, kind, name)).encode(), digest_size=8).hexdigest()


def has_content(branch: Branch) -> bool:
    if isinstance(branch.source, ApprovalHistory):
        return branch.source.is_edited
    return branch.kind in ("call", "turn", "step")


def _kind_and_name(branch: Branch) -> tuple[Kind | Literal["consult"], str]:
    if branch.kind == "call" and isinstance(branch.source, CallHistory):
        callee = NodeTopics.containing(branch.source.callee.topic or "")
        if callee and callee.kind == "agent":
            return "consult", callee.name
    return branch.kind, branch.name


def _end_of(run: RunHistory, branch: Branch, following: Branch | None) -> float | None:
    match branch.kind, branch.source:
        case (("call" | "handoff"), CallHistory(heard_in=heard)):
            # A branch's own seconds leave out the wait for an approval or a resume.
            return heard.timing.arrived - run.start.at if heard else None
        case (("handoff" | "fault" | "resume"), _):
            return branch.at
        case "queue", _:
            return following.at if following else None
    return None if branch.seconds is None else branch.at + branch.seconds

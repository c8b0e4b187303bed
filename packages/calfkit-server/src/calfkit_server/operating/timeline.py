"""One run's steps, from the index. What was said in them is fetched when it is asked for."""

from datetime import UTC, datetime
from itertools import dropwhile, takewhile
from typing import Any

from fastapi import APIRouter
from pydantic import Field

from calfkit_client.index.contents import Contents
from calfkit_client.index.history import RunHistory
from calfkit_client.runs.catalog import can_resume, why_not_resumable
from calfkit_client.timeline.indexed import outline_of
from calfkit_client.timeline.tree import Branch, descend
from calfkit_client.timeline.words import contents_of, ending_of, fill, unread_topics
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.run_rows import RunRow
from calfkit_core.values import json_text
from calfkit_server.errors import not_found
from calfkit_server.operating.spans import Span, has_content, span_id, spans_of
from calfkit_server.service.access import Access
from calfkit_server.service.listing import ListedRun
from calfkit_server.service.views import View
from calfkit_server.web.guard import OperatorDep
from calfkit_server.web.paths import IdRoute

router = APIRouter(tags=["operating"], route_class=IdRoute)

_UNREAD = "The topics that are gone, or that the server may not read."


class RunTimeline(ListedRun):
    seconds: float = Field(description="So far, if it has not ended.")
    turns: int
    why_not_resumable: str | None = Field(description="If it failed or was cancelled.")
    erased: bool
    spans: list[Span] = Field(description="The agents that held it in turn.")


class Timeline(View):
    id: str
    now: datetime
    runs: list[RunTimeline] = Field(description="One, or one for each agent of a chain.")


class RunWords(View):
    prompt: str | None
    output: str | None
    fault: ErrorReport | None


class RunContent(View):
    runs: list[RunWords]
    unread: list[str] = Field(description=_UNREAD)


class SpanContent(View):
    """What the broker no longer has is null."""

    input: Any = Field(default=None, description="A call's arguments, or a person's edit of them.")
    output: str | None = Field(default=None, description="A call's result, or what a step said.")
    fault: ErrorReport | None = None
    unread: list[str] = Field(default_factory=list, description=_UNREAD)


@router.get("/runs/{id:path}/timeline")
async def get_timeline(access: OperatorDep, id: str) -> Timeline:
    """Each step of a run that a worker has begun, nested, with its times, tokens and cost."""
    runs, now = await _starts_of(access, id), access.connection.transport.now()
    timelines = [_timeline_of(access, run, now) for run in runs]
    return Timeline(id=timelines[0].id, now=datetime.fromtimestamp(now, UTC), runs=timelines)


@router.get("/runs/{id:path}/timeline/content")
async def get_run_content(access: OperatorDep, id: str) -> RunContent:
    """The prompt and the ending of each of the timeline's `runs`."""
    runs, words = await _starts_of(access, id), []
    async with contents_of(access.connection, runs) as contents:
        for run in runs:
            output, fault = await ending_of(run, contents)
            words.append(RunWords(prompt=await contents.prompt(run), output=output, fault=fault))
    return RunContent(runs=words, unread=unread_topics(access.connection, contents))


@router.get("/runs/{id:path}/timeline/content/{span}")
async def get_span_content(access: OperatorDep, id: str, span: str) -> SpanContent:
    """The input and the output of a span that `has_content`."""
    runs = await _starts_of(access, id)
    branches = ((run, each) for run in runs for each in descend(outline_of(run)))
    found = next(((r, b) for r, b in branches if has_content(b) and span_id(r, b) == span), None)
    if found is None:
        raise not_found("span with content", span)
    run, branch = found
    async with contents_of(access.connection, runs) as contents:
        if isinstance(branch.source, RunRow):
            output, fault = await _said_in(run, branch.source, contents)
        else:
            fault = await fill(branch, contents)
            output = branch.text if branch.kind == "call" else None
    unread = unread_topics(access.connection, contents)
    return SpanContent(input=branch.args, output=output, fault=fault, unread=unread)


async def _starts_of(access: Access, id: str) -> list[RunHistory]:
    for meant in access.meanings(id):
        if found := await access.hub.histories(meant):
            return found
    raise not_found("run", id)


def _timeline_of(access: Access, run: RunHistory, now: float) -> RunTimeline:
    summary = access.viewer.summary(run)
    seconds = max((summary.ended_at.timestamp() if summary.ended_at else now) - run.start.at, 0)
    has_stopped = summary.status in ("failed", "cancelled")
    return RunTimeline(
        **dict(summary),
        seconds=round(seconds, 6),
        turns=run.spent().turns,
        can_resume=can_resume(run, now),
        why_not_resumable=why_not_resumable(run, now) if has_stopped else None,
        erased=run.is_erased,
        spans=spans_of(run, outline_of(run), seconds if summary.ended_at else None),
    )


async def _said_in(
    run: RunHistory, row: RunRow, contents: Contents
) -> tuple[str | None, ErrorReport | None]:
    """A step's words are the run's ending, its answer to a consult, or what it streamed."""
    if row is run.last and row.end:
        return await ending_of(run, contents)
    agents = outline_of(run, await contents.events([row]))
    for branch in descend(agents):
        answering = (s.steps[-1] for s in branch.steps[-1:] if s.kind == "agent" and s.steps)
        if row.end and branch.kind == "call" and any(step.source is row for step in answering):
            fault = await fill(branch, contents)
            return branch.text, fault
        if branch.kind == "agent" and any(step.source is row for step in branch.steps):
            _, *later = dropwhile(lambda step: step.source is not row, branch.steps)
            own = takewhile(lambda step: step.source is None or step.source is row, later)
            is_readable = row.inbox and row.inbox not in contents.unread and not contents.is_erased
            return "\n\n".join(filter(None, map(_line_of, own))) if is_readable else None, None
    return None, None


def _line_of(step: Branch) -> str | None:
    match step.kind:
        case "call":  # A coding agent runs its own tools, within a step.
            return f"{step.name}({json_text(step.args)}): {step.text or ''}"
        case "gate":
            return f"Gate {step.name} {step.outcome}. {step.text or ''}".rstrip()
    return step.text

"""Adds to a run's outline what was said in it, as far as the broker still has that."""

from collections.abc import Iterator, Sequence
from contextlib import aclosing
from typing import NamedTuple

from calfkit_client.connection import Connection
from calfkit_client.index.contents import Contents
from calfkit_client.index.history import ApprovalHistory, CallHistory, FrameHistory, RunHistory
from calfkit_client.index.run_info import info_of
from calfkit_client.runs.catalog import can_resume
from calfkit_client.timeline.indexed import outline_of
from calfkit_client.timeline.tree import Branch, Trace, descend
from calfkit_core.content.parts import text_of
from calfkit_core.faults import ErrorReport, render_fault_for_model
from calfkit_core.formats.run_rows import RunRow
from calfkit_core.formats.topics import is_made_by_reader


class Traces(NamedTuple):
    traces: list[Trace]
    """One, or in a chain one for each agent."""
    is_erased: bool
    unread: list[str]


async def read_traces(connection: Connection, run_id: str) -> Traces:
    if not (runs := await connection.index.histories(run_id)):
        return Traces([], False, [])
    async with contents_of(connection, runs) as contents:
        traces = [await _trace_of(run, contents, connection.transport.now()) for run in runs]
    return Traces(traces, contents.is_erased, unread_topics(connection, contents))


def contents_of(connection: Connection, runs: Sequence[RunHistory]) -> aclosing[Contents]:
    """`runs` are all the starts under one id."""
    run_id, is_erased = runs[0].last.correlation_id, any(run.is_erased for run in runs)
    return aclosing(Contents(connection.transport, run_id, is_erased=is_erased))


def unread_topics(connection: Connection, contents: Contents) -> list[str]:
    """Name those that are gone or may not be read. It is usual for an unnamed inbox to be gone."""
    lasting = (topic for topic in contents.unread if not is_made_by_reader(topic))
    return sorted(map(connection.namespace.topic, lasting))


async def ending_of(run: RunHistory, contents: Contents) -> tuple[str | None, ErrorReport | None]:
    """Give the output or the fault, of which the index has a short form."""
    answer, end = await contents.answer(run), run.last.end
    if end and end.error_type:
        brief = ErrorReport(error_type=end.error_type, message=end.error_message or "")
        return None, answer if isinstance(answer, ErrorReport) else brief
    return text_of(answer) if isinstance(answer, list) else None, None


async def fill(branch: Branch, contents: Contents) -> ErrorReport | None:
    """Give a call its arguments and result, or an approval its edit. Return the call's fault."""
    match branch.source:
        case CallHistory() as call if branch.kind == "call":
            if request := await contents.arguments(call):
                branch.name = call.callee.name or request.name or branch.name
                branch.args = request.shown_args
            if isinstance(result := await contents.result(call), ErrorReport):
                branch.text = render_fault_for_model(result)
                return result
            branch.text = None if result is None else text_of(result)
        case ApprovalHistory() as approval if approval.is_edited:
            decision = await contents.decision(approval)
            branch.args = decision.args if decision else "…"
    return None


async def _trace_of(run: RunHistory, contents: Contents, now: float) -> Trace:
    info = info_of(run)
    agents = outline_of(run, await contents.events(list(_rows_under(run.frames))))
    prompt = await contents.prompt(run)
    for branch in descend(agents):
        await fill(branch, contents)
    output, fault = await ending_of(run, contents)
    return Trace(
        correlation_id=info.correlation_id,
        status=info.status,
        started=run.start.at,
        seconds=(info.ended_at - info.started_at).total_seconds() if info.ended_at else None,
        agents=agents,
        spent=spent if (spent := run.spent()).turns else None,
        output=output,
        fault=fault,
        prompt=prompt,
        waiting_for=info.waiting_for,
        can_resume=can_resume(run, now),
    )


def _rows_under(frames: list[FrameHistory]) -> Iterator[RunRow]:
    for frame in frames:
        yield from frame.rows
        for call in frame.calls.values():
            yield from _rows_under(call.frames)

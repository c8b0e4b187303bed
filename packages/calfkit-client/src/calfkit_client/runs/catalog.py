"""Listing runs, whoever started them, and resuming those that failed."""

import asyncio
import builtins
import math
from datetime import UTC, datetime, timedelta
from typing import Any, overload

from calfkit_client.connection import Connection
from calfkit_client.inbox.feed import Feed
from calfkit_client.index.history import RunHistory
from calfkit_client.index.run_info import RunInfo, RunStatus, info_of
from calfkit_client.index.search import RunFilter
from calfkit_client.loops import Connections
from calfkit_client.runs.handles import InvocationHandle
from calfkit_client.runs.results import OutputT
from calfkit_core.content.parts import adapter_for
from calfkit_core.exceptions import RunNotResumableError
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.formats.wire import Address, CallMessage
from calfkit_core.ids import new_id
from calfkit_core.limits import check_correlation_id, check_count

_LOOKS_AGAIN = (0.05, 0.15, 0.5)
"""A fault and its row are sent together, so a caller may have the fault a moment sooner."""
_NO_LIMIT = 2**62


class Runs:
    """`client.runs`: the runs of the last 30 days, however they began."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def get(self, correlation_id: str) -> RunInfo | None:
        """Return how a run stands, or `None` if no worker has told of it. Of a chain, its last."""
        check_correlation_id(correlation_id)
        found = await self._connections.current().index.histories(correlation_id)
        return info_of(found[-1]) if found else None

    @overload
    async def resume(self, correlation_id: str) -> InvocationHandle[str]: ...
    @overload
    async def resume(
        self, correlation_id: str, output_type: type[OutputT]
    ) -> InvocationHandle[OutputT]: ...
    async def resume(self, correlation_id: str, output_type: Any = str) -> InvocationHandle[Any]:
        """Go on with a failed run from the step that failed, without repeating what succeeded.

        If someone else has just resumed it, this follows that. Raises `RunNotResumableError` for
        a run that is unknown, has not failed, or failed over seven days ago.
        """
        adapter_for(output_type)  # An unusable type fails here, not after a run.
        connection = self._connections.current()
        run = await failed_run(connection, check_correlation_id(correlation_id))
        feed = await send_resume(connection, run)
        return InvocationHandle(self._connections, feed, output_type, run.last.node)

    async def list(
        self,
        agent: str | None = None,
        status: RunStatus | None = None,
        since: datetime | timedelta | float | None = None,
        limit: int | None = 100,
    ) -> builtins.list[RunInfo]:
        """Return runs, the newest first.

        Args:
            agent: Only those that began at this agent.
            status: Only those that now have this status.
            since: Only those that began then or later: a time, a Unix time, or how long ago.
            limit: How many at most. `None` gives them all.
        """
        found = await find_runs(self._connections.current(), agent, status, since, limit)
        return builtins.list(map(info_of, found))


async def find_runs(
    connection: Connection,
    agent: str | None,
    status: RunStatus | None,
    since: datetime | timedelta | float | None,
    limit: int | None,
) -> list[RunHistory]:
    wanted = RunFilter(agent=agent, status=status, since=unix_time(connection, since))
    count = _NO_LIMIT if limit is None else min(check_count("limit", limit), _NO_LIMIT)
    return await connection.index.find(wanted, count)


async def failed_run(
    connection: Connection, correlation_id: str, agent: str | None = None
) -> RunHistory:
    """Return the start under this id that is to be resumed, or raise why there is none."""
    found = at_first = await connection.index.histories(correlation_id)
    for pause in _LOOKS_AGAIN:
        if found and all(run.last.end for run in found):
            break
        await asyncio.sleep(pause)
        found = await connection.index.histories(correlation_id)
    now = connection.transport.now()
    for look in found, at_first:  # Someone else's resume may have ended between the two.
        runs = [run for run in look if agent in (None, run.start.agent)]
        if resumable := [run for run in runs if why_not_resumable(run, now) is None]:
            return max(resumable, key=lambda run: run.last.end is not None)
    found = [run for run in found if agent in (None, run.start.agent)]
    if not found:
        why = "The run index has nothing of it. Check the id and the namespace."
        raise RunNotResumableError(correlation_id, why)
    raise RunNotResumableError(correlation_id, why_not_resumable(found[-1], now) or "")


def can_resume(run: RunHistory, now: float) -> bool:
    """Whether it has failed, and has a step to go on from."""
    return run.last.end is not None and why_not_resumable(run, now) is None


def why_not_resumable(run: RunHistory, now: float) -> str | None:
    if (end := run.last.end) is None:
        is_being_resumed = run.last.attempt and not run.last.handoff
        return None if is_being_resumed else f"It has not failed: it is {info_of(run).status}."
    if end.status != "failed":
        return "It has completed." if end.status == "completed" else "It was cancelled."
    if run.is_erased:
        return "Its conversation has been erased."
    if run.is_given_up and run.start.conversation:
        return "Its conversation has gone on since, or it was cancelled. Send a new turn."
    if run.is_given_up:
        return "It was cancelled after it failed."
    if end.kept_until is None:
        return (
            f"It ended with {end.error_type}, which leaves no step to go on from. Start it again, "
            "or replay it if it is in `ck deadletters`."
        )
    if end.kept_until <= now:
        until = datetime.fromtimestamp(end.kept_until, UTC)
        return f"Its steps were kept only until {until:%Y-%m-%d %H:%M} UTC. Start it again."
    return None


def next_attempt(run: RunHistory) -> int:
    """Of resumes with one number, the worker runs the first and refers the rest to it."""
    return (run.last.attempt or 0) + (1 if run.last.end else 0)


async def send_resume(connection: Connection, run: RunHistory) -> Feed:
    row, inbox = run.last, connection.inbox.topic
    call = CallMessage(
        v=2,
        correlation_id=row.correlation_id,
        start_id=new_id(),
        frame_id=row.frame_id,
        attempt=next_attempt(run),
        resumes=True,
        reply_to=Address(topic=inbox),
        emitter_node_kind="client",
        inbox=inbox,
        wants_state=True,
    )
    await connection.open_inbox()
    feed = connection.inbox.feed(call.correlation_id, call.start_id)
    topic = NodeTopics.of(row.kind, row.node).input
    await connection.dispatcher.send(feed, topic, row.node, call.encode(), row.partition)
    return feed


def unix_time(connection: Connection, since: datetime | timedelta | float | None) -> float:
    match since:
        case None:
            return 0
        case datetime():
            seconds = since.timestamp()
        case timedelta():
            seconds = connection.transport.now() - since.total_seconds()
        case int() | float() if not isinstance(since, bool) and math.isfinite(since):
            seconds = since
        case _:
            raise TypeError(f"since is a datetime, a timedelta or a Unix time, not {since!r:.80}.")
    return max(math.floor(round(seconds * 1000, 3)) / 1000, 0)  # As Kafka stamps a start.

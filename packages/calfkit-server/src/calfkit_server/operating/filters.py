"""The filters that the list of runs, their figures and a bulk resume have in common."""

from math import inf
from typing import Annotated, TypeAlias

from fastapi import Depends, Query
from pydantic import AwareDatetime

from calfkit_client.index.run_info import RunStatus
from calfkit_client.index.search import RunFilter
from calfkit_client.runs.catalog import unix_time
from calfkit_core.limits import MAX_CORRELATION_ID_CHARS
from calfkit_server.errors import checking_input
from calfkit_server.web.guard import AccessDep


async def _filter_of(
    access: AccessDep,
    agent: Annotated[str | None, Query(description="The one that a run began at.")] = None,
    status: RunStatus | None = None,
    since: Annotated[AwareDatetime | None, Query(description="Begun then or later.")] = None,
    until: Annotated[AwareDatetime | None, Query(description="Begun before then.")] = None,
    conversation: Annotated[str | None, Query(max_length=MAX_CORRELATION_ID_CHARS)] = None,
    id: Annotated[
        str | None, Query(max_length=MAX_CORRELATION_ID_CHARS, description="How its id begins.")
    ] = None,
) -> RunFilter:
    with checking_input():
        return RunFilter(
            agent=agent or None,
            status=status,
            since=unix_time(access.connection, since),
            until=inf if until is None else unix_time(access.connection, until),
            conversations=(conversation,) if conversation else (),
            id_prefixes=(id,) if id else (),
        )


FilterDep: TypeAlias = Annotated[RunFilter, Depends(_filter_of)]

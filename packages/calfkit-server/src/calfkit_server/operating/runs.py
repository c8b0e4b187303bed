"""The list of runs, and resuming many of them at once."""

import asyncio
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field, StrictInt

from calfkit_client.index.history import RunHistory
from calfkit_client.index.search import cursor_after
from calfkit_client.runs.catalog import can_resume, why_not_resumable
from calfkit_server import limits
from calfkit_server.operating.filters import FilterDep
from calfkit_server.service import listing
from calfkit_server.service.access import Access
from calfkit_server.service.views import View
from calfkit_server.web.guard import AccessDep, OperatorDep
from calfkit_server.web.requests import Body

router = APIRouter(tags=["operating"])

_RESUMES_AT_ONCE = 16


class Failure(Body):
    """One failure of one run. A run that is resumed and fails again has the next `attempt`."""

    id: str = Field(description="The run's correlation id.")
    agent: str
    attempt: StrictInt


class Resumable(View):
    count: int
    not_resumable: int = Field(description="The failed runs that have no step to go on from.")
    runs: list[Failure] = Field(description="The oldest first. Past a limit, the newest of them.")


class Confirmed(Body):
    runs: list[Failure] = Field(max_length=limits.MAX_RUNS_PER_PAGE)


class Skipped(View):
    id: str
    reason: str


class Resumed(View):
    resumed: list[str]
    skipped: list[Skipped]


@router.get("/runs")
async def list_runs(
    access: AccessDep,
    wanted: FilterDep,
    limit: Annotated[int, Query(ge=1, le=limits.MAX_RUNS_PER_PAGE)] = 50,
    cursor: Annotated[str | None, Query(description="A page's `next`.")] = None,
    mine: Annotated[bool, Query(description="Only your own, though an operator.")] = False,
) -> listing.RunPage:
    """Your own runs. An operator gets every run of the mesh, however it began."""
    return await listing.list_runs(access, wanted, limit, cursor or None, mine=mine)


@router.get("/resumable")
async def find_resumable(access: OperatorDep, wanted: FilterDep) -> Resumable:
    """The failed runs that can be resumed, whatever `status` says. Post them back to do it."""
    wanted, now = replace(wanted, status="failed"), access.connection.transport.now()
    runs: list[Failure] = []
    failed, count, cursor = 0, 0, None
    while page := await listing.find_runs(access, wanted, 2000, cursor):
        found = [r for r in page if can_resume(r, now) and access.caller.may_call(r.start.agent)]
        runs += map(_failure_of, found[: limits.MAX_RESUMABLE_LISTED - len(runs)])
        failed, count, cursor = failed + len(page), count + len(found), cursor_after(page[-1])
    return Resumable(count=count, not_resumable=failed - count, runs=runs[::-1])


@router.post("/resumable")
async def resume_confirmed(access: OperatorDep, body: Confirmed) -> Resumed:
    """Resume these failures and no others. To send the same again resumes nothing twice."""
    await access.hub.check_broker()
    failures, done = list(dict.fromkeys(body.runs)), Resumed(resumed=[], skipped=[])
    for first in range(0, len(failures), _RESUMES_AT_ONCE):
        some = failures[first : first + _RESUMES_AT_ONCE]
        reasons = await asyncio.gather(*(_resume(access, failure) for failure in some))
        for failure, reason in zip(some, reasons, strict=True):
            if reason:
                done.skipped.append(Skipped(id=failure.id, reason=reason))
            else:
                done.resumed.append(failure.id)
    return done


async def _resume(access: Access, failure: Failure) -> str | None:
    """Return why it was left alone, if it was."""
    if not access.caller.may_call(failure.agent):
        return "This login may not call its agent."
    found = await access.connection.index.histories(failure.id)
    if not (starts := [run for run in found if run.start.agent == failure.agent]):
        return "The run index has nothing of it."
    now = access.connection.transport.now()
    same = [run for run in starts if _failure_of(run) == failure]
    if run := next((run for run in same if can_resume(run, now)), None):
        await access.resume_found(run)
        return None
    return (same and why_not_resumable(same[-1], now)) or "It has been resumed since."


def _failure_of(run: RunHistory) -> Failure:
    return Failure(id=run.last.correlation_id, agent=run.start.agent, attempt=run.last.attempt or 0)

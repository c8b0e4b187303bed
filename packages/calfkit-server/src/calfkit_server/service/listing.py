"""Lists the runs that a caller may see: an operator everyone's, and anyone else their own."""

from dataclasses import replace

from pydantic import Field

from calfkit_client.index.search import RunFilter, cursor_after, place_in
from calfkit_client.runs.catalog import can_resume
from calfkit_server.errors import checking_input
from calfkit_server.service.access import Access
from calfkit_server.service.views import RunSummary, View


class ListedRun(RunSummary):
    can_resume: bool


class RunPage(View):
    runs: list[ListedRun] = Field(description="The newest first. Each agent of a chain has one.")
    next: str | None = Field(description="The cursor of the next page, if there is one.")


async def list_runs(
    access: Access, wanted: RunFilter, limit: int, cursor: str | None = None
) -> RunPage:
    """`wanted` is what `in_mesh` gave."""
    if cursor is not None:
        with checking_input():
            place_in(cursor)
    await access.hub.check_broker()
    found = await access.connection.index.find(wanted, limit + 1, cursor)
    now = access.connection.transport.now()
    runs = [
        ListedRun(**dict(access.viewer.summary(run)), can_resume=can_resume(run, now))
        for run in found[:limit]
    ]
    return RunPage(runs=runs, next=cursor_after(found[limit - 1]) if len(found) > limit else None)


def in_mesh(access: Access, wanted: RunFilter) -> RunFilter:
    """Turn a filter whose ids are as the caller knows them into one that keeps to their runs."""
    made = f"{access.scope.prefix}-"
    prefixes = [meant for given in wanted.id_prefixes for meant in access.meanings(given)]
    if any(map(made.startswith, wanted.id_prefixes)):
        prefixes.append(made)
    if not (prefixes or access.caller.operator):
        prefixes = [made, access.scope.in_mesh("")]
    conversations = [meant for given in wanted.conversations for meant in access.meanings(given)]
    return replace(wanted, id_prefixes=tuple(prefixes), conversations=tuple(conversations))

"""Lists the runs that a caller may see: an operator everyone's, and anyone else their own."""

from dataclasses import replace

from pydantic import Field

from calfkit_client.index.history import RunHistory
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
    access: Access, wanted: RunFilter, limit: int, cursor: str | None = None, *, mine: bool = False
) -> RunPage:
    found = await find_runs(access, wanted, limit + 1, cursor, mine=mine)
    now = access.connection.transport.now()
    runs = [
        ListedRun(**dict(access.viewer.summary(run)), can_resume=can_resume(run, now))
        for run in found[:limit]
    ]
    return RunPage(runs=runs, next=cursor_after(found[limit - 1]) if len(found) > limit else None)


async def find_runs(
    access: Access, wanted: RunFilter, limit: int, cursor: str | None = None, *, mine: bool = False
) -> list[RunHistory]:
    """The filter's ids are as the caller knows them. With `mine`, an operator gets their own."""
    if cursor is not None:
        with checking_input():
            place_in(cursor)
    mine = mine or not access.caller.operator
    return await access.hub.find(in_mesh(access, wanted, mine=mine), limit, cursor, called=mine)


def in_mesh(access: Access, wanted: RunFilter, *, mine: bool = False) -> RunFilter:
    """Give a filter the ids that the mesh knows."""

    def meant(ids: tuple[str, ...]) -> list[str]:
        found = [each for given in ids for each in access.meanings(given)]
        return list(filter(access.scope.owns, found)) if mine else found

    made, prefixes = f"{access.scope.prefix}-", meant(wanted.id_prefixes)
    if any(map(made.startswith, wanted.id_prefixes)):
        prefixes.append(made)
    if mine and not prefixes:
        prefixes = [made, access.scope.in_mesh("")]
    chats = meant(wanted.conversations)
    return replace(wanted, id_prefixes=tuple(prefixes), conversations=tuple(chats))

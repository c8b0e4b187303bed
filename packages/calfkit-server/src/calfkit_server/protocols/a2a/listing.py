"""A page of a caller's tasks."""

from bisect import insort
from typing import NamedTuple

from a2a.types import ListTasksRequest, ListTasksResponse
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import InvalidParamsError
from a2a.utils.task import (
    ListTasksCursor,
    decode_list_tasks_cursor,
    encode_list_tasks_cursor,
    validate_page_size,
)

from calfkit_server.protocols.a2a.tasks import changed_at, task_of, task_state
from calfkit_server.service.access import Access
from calfkit_server.service.run import Run
from calfkit_server.service.views import RunState


class _Listed(NamedTuple):
    place: ListTasksCursor
    run: Run
    state: RunState


async def page_of(access: Access, agent: str, asked: ListTasksRequest) -> ListTasksResponse:
    """The index has runs by their start, and A2A wants them by their last change."""
    size = asked.page_size if asked.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
    validate_page_size(size)
    after = decode_list_tasks_cursor(asked.page_token) if asked.page_token else None
    if asked.page_token and after is None:
        raise InvalidParamsError("This is no pageToken. Use one that a page gave.")
    total, latest = 0, list[_Listed]()
    async for run in access.own_runs(agent, asked.context_id or None):
        if _matches(state := run.standing(), asked):
            total, place = total + 1, _place_of(state)
            if not after or place.sort_key() < after.sort_key():
                insort(latest, _Listed(place, run, state), key=lambda each: each.place.sort_key())
                del latest[: -size - 1]  # One more than the page shows that there is a next.
    page = latest[::-1][:size]
    states = [await each.run.state() if asked.include_artifacts else each.state for each in page]
    return ListTasksResponse(
        tasks=list(map(task_of, states)),
        next_page_token=encode_list_tasks_cursor(page[-1].place) if len(latest) > size else "",
        page_size=size,
        total_size=total,
    )


def _matches(state: RunState, asked: ListTasksRequest) -> bool:
    is_recent = _nanoseconds(state) >= asked.status_timestamp_after.ToNanoseconds()
    return is_recent and (not asked.status or asked.status == task_state(state))


def _place_of(state: RunState) -> ListTasksCursor:
    return ListTasksCursor(_nanoseconds(state), state.correlation_id)


def _nanoseconds(state: RunState) -> int:
    return round(changed_at(state).timestamp() * 1_000_000) * 1000

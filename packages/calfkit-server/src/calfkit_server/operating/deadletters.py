"""The records that no node could handle."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from calfkit_client.broker.pieces import size_of, whole
from calfkit_client.control.deadletters import (
    DeadLetter,
    dead_letter_ids,
    replay,
    visible_dead_letters,
)
from calfkit_core.faults import ErrorReport
from calfkit_server import limits
from calfkit_server.errors import Refusal, not_found
from calfkit_server.service.access import Access
from calfkit_server.service.views import RunError, View
from calfkit_server.web.guard import OperatorDep

router = APIRouter(tags=["operating"])


class Letter(View):
    id: int
    time: datetime
    node: str
    replayable: bool
    key: str = Field(description="As a rule, the run's correlation id.")
    error: RunError


class Letters(View):
    letters: list[Letter] = Field(description="The newest first.")
    total: int = Field(description="It counts those of erased conversations, which are not shown.")
    next: str | None = Field(description="The cursor of the next page, if there may be one.")


class FirstWritten(View):
    topic: str
    partition: int
    offset: int


class WholeLetter(Letter):
    fault: ErrorReport
    origin: FirstWritten | None
    value: str = Field(description="The record, as text.")
    value_bytes: int
    truncated: bool


class Replayed(View):
    id: int
    node: str


@router.get("/deadletters")
async def list_dead_letters(
    access: OperatorDep,
    limit: Annotated[int, Query(ge=1, le=100)] = 50,
    cursor: Annotated[int | None, Query(ge=0, description="A page's `next`.")] = None,
) -> Letters:
    await access.hub.check_broker()
    ids = await dead_letter_ids(access.connection.transport)
    unread = ids if cursor is None else range(ids.start, min(cursor, ids.stop))
    letters: list[DeadLetter] = []
    while unread and len(letters) < limit:
        letters += reversed(await visible_dead_letters(access.connection, unread[-limit:]))
        unread = unread[:-limit]
    has_more = bool(unread) or len(letters) > limit
    return Letters(
        letters=list(map(_letter_of, letters[:limit])),
        total=len(ids),
        next=str(letters[limit - 1].record.offset) if has_more else None,
    )


@router.get("/deadletters/{id}")
async def get_dead_letter(access: OperatorDep, id: int) -> WholeLetter:
    letter = await _find(access, id)
    value = (await whole(access.connection.transport, letter.record)).value or b""
    shown, origin = value[: limits.MAX_DEAD_LETTER_BYTES_SHOWN], letter.cause.origin
    return WholeLetter(
        **dict(_letter_of(letter)),
        fault=letter.cause.report,
        origin=FirstWritten.model_validate(origin, from_attributes=True) if origin else None,
        value=shown.decode(errors="backslashreplace"),
        value_bytes=size_of(letter.record),
        truncated=len(shown) < size_of(letter.record),
    )


@router.post("/deadletters/{id}/replay", status_code=202)
async def replay_dead_letter(access: OperatorDep, id: int) -> Replayed:
    """Give the record to its node again, with the same idempotency keys. The letter stays."""
    letter = await _find(access, id)
    if not access.caller.may_call(letter.cause.node):
        raise Refusal(403, "forbidden", f"This login may not call {letter.cause.node!r}.")
    if not letter.is_replayable:
        message = f"Dead letter {id} holds no call, so it cannot be replayed."
        raise Refusal(409, "not_replayable", message)
    await replay(access.connection.transport, letter)
    return Replayed(id=id, node=letter.cause.node)


async def _find(access: Access, id: int) -> DeadLetter:
    await access.hub.check_broker()
    is_stored = id in await dead_letter_ids(access.connection.transport)
    if found := is_stored and await visible_dead_letters(access.connection, range(id, id + 1)):
        return found[0]
    raise not_found("dead letter", str(id))


def _letter_of(letter: DeadLetter) -> Letter:
    record, report = letter.record, letter.cause.report
    return Letter(
        id=record.offset,
        time=datetime.fromtimestamp(record.timestamp / 1000, UTC),
        node=letter.cause.node,
        replayable=letter.is_replayable,
        key=(record.key or b"").decode(errors="backslashreplace"),
        error=RunError(type=report.error_type, message=report.message),
    )

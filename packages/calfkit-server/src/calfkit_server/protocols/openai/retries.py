"""Lets a retry that has no key find its run, on any server.

OpenAI's SDKs send a request again after a timeout or a lost connection. Only its body, and a header
that counts the attempts, say what it repeats, and a body may be sent twice on purpose. So a run's
answer goes to one request alone, and a retry starts a run only if no other can be its own.
"""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from calfkit_core.formats.rows import Receipt, RequestStage
from calfkit_core.ids import new_id
from calfkit_server.errors import OUTAGES, Refusal
from calfkit_server.protocols.openai.errors import naming
from calfkit_server.service.access import Access

_DEFAULT_TIMEOUT = 600
_LONGEST_PAUSE = 60
_TIME_TO_RETRY = 15
"""After a lost connection the SDKs pause for up to 8 s, and allow 5 s to connect."""


class _Holder(NamedTuple):
    """The request that a run's answer is for."""

    run: str
    retry: int
    stage: RequestStage
    at: float
    note: str | None = None


class Attempt:
    """One sending of a request. `run` is a new id, unless `find_run` finds an earlier attempt's."""

    def __init__(self, access: Access, body: bytes, headers: Mapping[str, str]) -> None:
        self._access = access
        self._receipts = access.hub.receipts
        self._prefix = f"chatcmpl-{hashlib.blake2b(body, digest_size=10).hexdigest()}-"
        self._retry = _number(headers.get("x-stainless-retry-count"))
        # The Python SDK names its timeout in the first header, and the others in the second.
        timeout = headers.get("x-stainless-read-timeout") or headers.get("x-stainless-timeout")
        self._timeout = _number(timeout) or _DEFAULT_TIMEOUT
        self.run = f"{self._prefix}{self._retry}-{new_id()}"

    async def find_run(self) -> None:
        """Raises a refusal if its own run may be one whose answer it cannot have."""
        holders = await self._may_be_own() if self._retry else []
        for holder in sorted(holders, key=lambda each: each.stage != "left"):
            if self._may_follow(holder) and await self._note(holder.run, "waiting"):
                self.run = holder.run
                return
        if holders:
            raise _uncertain("This retry may repeat an earlier request, or be new", holders[0].run)

    async def take_answer(self) -> None:
        """Call it before any of the answer is sent."""
        if not await self._note(self.run, "answered"):
            raise _uncertain("A retry with the same body took this request's place", self.run)

    async def leave(self) -> None:
        """Say that none of the answer was sent."""
        with suppress(*OUTAGES):
            await self._note(self.run, "left")

    async def _may_be_own(self) -> list[_Holder]:
        """Of the runs that an earlier attempt may have started, the newest first."""
        since = self._now() - self._retry * (self._timeout + _LONGEST_PAUSE)
        found = []
        for run, _ in await self._access.ids_starting(self._prefix):
            holder = self._holder(run)
            if self._started_by(run) < self._retry and await self._was_held(holder, since):
                found.append(holder)
        return found

    async def _was_held(self, holder: _Holder, since: float) -> bool:
        """A client with no timeout may have waited for days before its server died."""
        if holder.at >= since or holder.stage != "waiting":
            return holder.at >= since
        if (run := await self._access.find(holder.run)) is None:
            return False
        ended_at = (await run.state()).ended_at
        return ended_at is None or ended_at.timestamp() >= since

    def _may_follow(self, holder: _Holder) -> bool:
        if holder.stage == "left":  # If that was long ago, its sender has given it up.
            return self._now() - holder.at <= (self._retry - holder.retry) * _TIME_TO_RETRY
        return holder.stage == "waiting" and holder.retry < self._retry

    async def _note(self, run: str, stage: RequestStage) -> bool:
        """Return whether it counts, which the order of the receipts settles for all servers."""
        in_mesh = self._access.scope.in_mesh(run)
        if not (earlier := self._receipts.known(in_mesh)):
            return True  # Their topic was deleted, so no retry can find the run.
        note = {"start_id": new_id(), "at": self._now(), "retry": self._retry, "stage": stage}
        await self._receipts.claim(in_mesh, earlier[0].model_copy(update=note | {"is_sent": False}))
        return self._holder(run).note == note["start_id"]

    def _holder(self, run: str) -> _Holder:
        receipts = self._receipts.known(self._access.scope.in_mesh(run))
        holder = _Holder(run, self._started_by(run), "waiting", receipts[0].at if receipts else 0)
        for each in receipts:
            if each.stage and _replaces(each, holder):
                holder = _Holder(run, each.retry or 0, each.stage, each.at, each.start_id)
        return holder

    def _started_by(self, run: str) -> int:
        return _number(run.removeprefix(self._prefix))

    def _now(self) -> float:
        return self._access.connection.transport.now()


def _replaces(note: Receipt, holder: _Holder) -> bool:
    """A later attempt takes over, since a proxy may keep an earlier one's connection open."""
    retry = note.retry or 0
    if note.stage == "waiting":
        return holder.stage != "answered" and retry > holder.retry
    return retry == holder.retry


def _uncertain(why: str, run: str) -> Refusal:
    message = (
        f"{why}, so it gets no answer. To have that of the run {run!r}, send the request with that "
        "id as its Idempotency-Key. To run the agent again, send it anew."
    )
    return Refusal(424, "retry_uncertain", message, naming(run))


def _number(given: str | None) -> int:
    return int(found[0]) if (found := re.match(r"[0-9]{1,9}", given or "")) else 0

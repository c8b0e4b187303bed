"""Asks an operator about approvals in a message, and reads the one that comes back."""

import json
import re
from contextlib import suppress
from typing import Any

from a2a.types import Message, Part
from a2a.utils.errors import InvalidParamsError

from calfkit_server.protocols.a2a.parts import data_part, value_in
from calfkit_server.protocols.decisions import Verdict, facts, question, settle
from calfkit_server.service.access import Access
from calfkit_server.service.run import Run
from calfkit_server.service.views import Approval

_ID = r"(?:\s+(?P<id>[0-9a-f]{24}))?"
_ALLOW = re.compile(rf"allow{_ID}\.?", re.IGNORECASE | re.ASCII)
_DENY = re.compile(rf"deny{_ID}(?:\.|\s*:(?P<reason>.*))?", re.IGNORECASE | re.ASCII | re.DOTALL)
_HOW = (
    "Nothing was decided. Answer `allow ID`, `deny ID` or `deny ID: the reason`, or with the data "
    '{"id": ID, "approved": true, "editedArgs": {...}}, and put nothing else in the message.'
)


def asking(approvals: list[Approval]) -> list[Part]:
    lines = (f"{question(a)} Answer `allow {a.id}` or `deny {a.id}: why`." for a in approvals)
    return [Part(text="\n".join(lines)), data_part({"approvals": list(map(facts, approvals))})]


async def pass_on(access: Access, run: Run, message: Message) -> None:
    """Each part answers one approval. Unless all are clear, none counts."""
    answers = list(map(_answer_in, message.parts))
    ids = [approval_id or await _only_approval(run) for approval_id, _ in answers]
    if len(set(ids)) < len(ids):
        raise InvalidParamsError(_HOW)
    for approval_id, (_, verdict) in zip(ids, answers, strict=True):
        await settle(access, run, approval_id, verdict)


def _answer_in(part: Part) -> tuple[str | None, Verdict]:
    text = part.text.strip()
    if found := _ALLOW.fullmatch(text):
        return _id_in(found["id"]), Verdict(approved=True)
    if found := _DENY.fullmatch(text):
        reason = (found["reason"] or "").strip() or None
        return _id_in(found["id"]), Verdict(approved=False, reason=reason)
    given: Any = value_in(part.data)
    with suppress(ValueError, RecursionError):
        given = json.loads(text, object_pairs_hook=_with_each_key_once)
    if not isinstance(given, dict):
        raise InvalidParamsError(_HOW)
    return _id_in(given.pop("id", None)), Verdict.read(given)


def _with_each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise InvalidParamsError(_HOW)
    return fields


def _id_in(given: object) -> str | None:
    return None if given is None else str(given).strip().lower()


async def _only_approval(run: Run) -> str:
    """A bare `allow` that is sent twice must not also allow the call that the run makes next."""
    pending = (await run.state()).approvals
    if len(pending) == 1 and run.has_asked_only(pending[0]):
        return pending[0].id
    if pending:
        raise InvalidParamsError(f"Name the approval, as this task may have had others. {_HOW}")
    raise InvalidParamsError("This task waits for no approval, so nothing was decided.")

"""Approvals as interrupts. An interrupt's id says where its run left off, for any server."""

from collections.abc import AsyncGenerator, AsyncIterator

from ag_ui import core

from calfkit_server.errors import Refusal
from calfkit_server.protocols.decisions import Verdict, answer_schema, facts, question, settle
from calfkit_server.service.access import Access
from calfkit_server.service.events import Event
from calfkit_server.service.run import Run
from calfkit_server.service.views import Approval

_DISMISSED = Verdict(approved=False, reason="The request for approval was dismissed.")


def interrupt_of(approval: Approval, event_id: str, is_shown: bool) -> core.Interrupt:
    """`is_shown` says whether the client has the call. It has none of a peer that is consulted."""
    return core.Interrupt(
        id=f"{approval.id}.{event_id}.{approval.run}",
        reason="tool_call" if is_shown else "confirmation",
        tool_call_id=approval.tool_call_id if is_shown else None,
        message=question(approval),
        response_schema=answer_schema(approval),
        expires_at=approval.expires_at.isoformat() if approval.expires_at else None,
        metadata={"approval": facts(approval)},
    )


async def resume(
    access: Access, agent: str, thread: str, entries: list[core.ResumeEntry]
) -> tuple[Run, AsyncGenerator[Event, None]]:
    """Pass on the answers. Return their run, and its events that the client has not had."""
    ids = [entry.interrupt_id.split(".", 2) for entry in entries]
    if len(ids[0]) != 3 or any(each[1:] != ids[0][1:] for each in ids):
        raise _unknown()
    if len({each[0] for each in ids}) < len(ids):
        raise Refusal(422, "invalid", "Nothing was decided. Answer each interrupt once.")
    _, left_off, run_id = ids[0]
    run = await access.run(run_id)
    if (run.agent, run.conversation) != (agent, thread):
        raise _unknown()
    rest = run.events(left_off)
    verdicts = [_DISMISSED if e.status == "cancelled" else Verdict.read(e.payload) for e in entries]
    for (approval_id, *_), verdict in zip(ids, verdicts, strict=True):
        try:
            await settle(access, run, approval_id, verdict)
        except Refusal as refusal:
            if refusal.status not in (404, 409):
                raise
            if verdict is not _DISMISSED:
                why = refusal.message if refusal.status == 409 else "The call no longer waits."
                message = f"{why} To see the rest of the run, resume with the status `cancelled`."
                raise Refusal(409, "already_decided", message) from None
    return run, rest


async def check_none_open(access: Access, agent: str, thread: str, run_id: str) -> None:
    """A new turn would wait, with no word, behind the one that this very person holds up."""
    if not access.caller.operator or not await access.approvals(limit=1):
        return
    async for run in _waiting_runs(access, agent, thread):
        if run.id != run_id and (approvals := run.standing().approvals):
            raise Refusal(
                409,
                "interrupt_open",
                f"The run {run.id!r} of this thread waits for the approval {approvals[0].id}. "
                "Answer it with `resume`, or in the console.",
            )


async def _waiting_runs(access: Access, agent: str, thread: str) -> AsyncIterator[Run]:
    async for run in access.own_runs(agent, thread, status="waiting"):
        yield run
    # A coding agent asks in the middle of a step, of which the index says nothing.
    rows = access.hub.approvals.pending()
    for id in {row.correlation_id for row in rows if row.waiter.call_id is None}:
        found = await access.find(access.scope.shown(id)) if access.scope.owns(id) else None
        if found and (found.agent, found.conversation) == (agent, thread):
            yield found


def _unknown() -> Refusal:
    return Refusal(404, "not_found", "These are not the interrupts of one run of this thread.")

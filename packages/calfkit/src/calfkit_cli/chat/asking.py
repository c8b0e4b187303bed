"""What `ck call` and `ck chat` share: finding the agent, and attending to its run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from operator import not_

from calfkit_cli.output.problems import Problem, checking_input
from calfkit_cli.output.steps import fault_lines, request_text
from calfkit_cli.output.terminal import note
from calfkit_cli.settings.destination import Destination
from calfkit_client.client import Client, connection_of
from calfkit_client.control.approvals import PendingApproval
from calfkit_core.exceptions import CalfkitError
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.topics import agent_input
from calfkit_core.limits import check_node_name
from calfkit_core.polling import poll

_APPROVAL_POLL = 0.3
_RESTART_SECONDS = 8


async def require_online(client: Client, name: str) -> None:
    """Refuse an agent that is not there, after a wait for one that may only be reloading."""
    with checking_input():
        topic = agent_input(check_node_name(name))
    connection = connection_of(client)
    await connection.transport.start()
    offline_hint = partial(connection.directory.offline_hint, name)
    hint = await offline_hint()
    if hint and await connection.transport.describe([topic]):
        note(f"Waiting for {name} to come back online.")
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESTART_SECONDS):
                hint = await poll(offline_hint, until=not_)
    if hint:
        raise Problem(hint)


async def approvals_of(client: Client, run_id: str) -> AsyncIterator[PendingApproval]:
    """Yield each of a run's approvals once. They are polled for, since an event can be lost."""
    seen: set[str] = set()

    async def unseen() -> PendingApproval | None:
        pending = await _pending(client) or []
        return next((p for p in pending if p.correlation_id == run_id and p.id not in seen), None)

    await asyncio.sleep(_APPROVAL_POLL)  # A run that ends sooner is spared reading the table.
    while approval := await poll(unseen, every=_APPROVAL_POLL):
        seen.add(approval.id)
        yield approval


async def until_settled(client: Client, approval: PendingApproval) -> None:
    def lacks_it(pending: list[PendingApproval] | None) -> bool:
        return pending is not None and all(other.id != approval.id for other in pending)

    await poll(partial(_pending, client), until=lacks_it, every=_APPROVAL_POLL)


async def _pending(client: Client) -> list[PendingApproval] | None:
    with suppress(CalfkitError, TimeoutError):
        return await client.approvals.list()
    return None


def note_approval(approval: PendingApproval, destination: Destination) -> None:
    allow = destination.command("approvals", "allow", approval.id)
    note(f"{approval.agent} waits for approval of {request_text(approval)}. To give it: {allow}")


def note_failure(report: ErrorReport, run_id: str, destination: Destination) -> None:
    note("The run failed: " + "\n".join(fault_lines(report)))
    note(f"See its steps with: {destination.command('trace', run_id)}")

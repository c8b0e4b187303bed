"""What `ck call` and `ck chat` share: finding the agent, and attending to its run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from calfkit_cli.output.problems import Problem, checking_input
from calfkit_cli.output.steps import fault_lines, request_text
from calfkit_cli.output.terminal import note
from calfkit_cli.settings.connection import command_line
from calfkit_client.client import Client, connection_of
from calfkit_client.control.approvals import PendingApproval
from calfkit_core.exceptions import CalfkitError
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.topics import agent_input
from calfkit_core.limits import check_node_name

APPROVAL_POLL = 0.3
_RESTART_SECONDS = 8


async def require_online(client: Client, name: str) -> None:
    """Refuse an agent that is not there, after a wait for one that may only be reloading."""
    with checking_input():
        topic = agent_input(check_node_name(name))
    await connection_of(client).transport.start()
    hint = await connection_of(client).directory.offline_hint(name)
    if hint and await connection_of(client).transport.describe([topic]):
        note(f"Waiting for {name} to come back online.")
        with suppress(TimeoutError):
            async with asyncio.timeout(_RESTART_SECONDS):
                while hint := await connection_of(client).directory.offline_hint(name):  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
    if hint:
        raise Problem(hint)


async def approvals_of(client: Client, run_id: str) -> AsyncIterator[PendingApproval]:
    """Yield each of a run's approvals once. They are polled for, since an event can be lost."""
    seen: set[str] = set()
    while True:
        await asyncio.sleep(APPROVAL_POLL)
        with suppress(CalfkitError, TimeoutError):
            for approval in await client.approvals.list():
                if approval.correlation_id == run_id and approval.id not in seen:
                    seen.add(approval.id)
                    yield approval


def note_approval(approval: PendingApproval, host: str | None) -> None:
    allow = command_line(host, "approvals", "allow", approval.id)
    note(f"{approval.agent} waits for approval of {request_text(approval)}. To give it: {allow}")


def note_failure(report: ErrorReport, run_id: str, host: str | None) -> None:
    note("The run failed: " + "\n".join(fault_lines(report)))
    note(f"See its steps with: {command_line(host, 'trace', run_id)}")

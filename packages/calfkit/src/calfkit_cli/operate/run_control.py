"""`ck approvals` and `ck cancel`: deciding whether a run goes on."""

import json
from contextlib import suppress
from typing import Any

from calfkit_cli.output.problems import UsageProblem, checking_input
from calfkit_cli.output.steps import request_text
from calfkit_cli.output.terminal import say, show_json, show_table
from calfkit_cli.settings.connection import on_mesh
from calfkit_cli.settings.destination import Destination
from calfkit_cli.settings.environment import login_name
from calfkit_client.client import Client
from calfkit_core.events import Allow, Deny
from calfkit_core.limits import check_correlation_id


def list_approvals(destination: Destination, as_json: bool) -> None:
    pending = on_mesh(destination, lambda client: client.approvals.list())
    if as_json:
        return show_json(
            [
                {"id": p.id, "correlation_id": p.correlation_id, "agent": p.agent}
                | {"tool": p.request.tool, "detail": p.request.detail}
                | {"requested_at": p.requested_at and p.requested_at.isoformat(timespec="seconds")}
                for p in pending
            ]
        )
    rows = [
        {"id": p.id, "run": p.correlation_id, "agent": p.agent}
        | {"asked (utc)": f"{p.requested_at:%Y-%m-%d %H:%M}" if p.requested_at else ""}
        | {"call": request_text(p)}
        for p in pending
    ]
    return show_table(rows, empty="No call is waiting for approval.")


def allow(approval_id: str, by: str | None, args: str | None, destination: Destination) -> None:
    _resolve(approval_id, Allow(), by, None if args is None else _arguments(args), destination)
    say("Allowed." if args is None else "Allowed, if the tool takes these arguments.")


def deny(approval_id: str, reason: str | None, by: str | None, destination: Destination) -> None:
    _resolve(approval_id, Deny(reason), by, None, destination)
    say("Denied.")


def _resolve(
    approval_id: str,
    decision: Allow | Deny,
    by: str | None,
    args: dict[str, Any] | None,
    destination: Destination,
) -> None:
    async def resolve(client: Client) -> None:
        with checking_input():
            who = login_name() if by is None else by.strip()
            await client.approvals.resolve(approval_id, decision, by=who, args=args)

    on_mesh(destination, resolve)


def _arguments(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(args := json.loads(text), dict):
            return args
    raise UsageProblem(
        """--args takes a JSON object of all the arguments, such as '{"euros": 80}'."""
    )


def cancel(run_id: str, destination: Destination) -> None:
    with checking_input():
        run_id = check_correlation_id(run_id.strip())
    on_mesh(destination, lambda client: client.cancel(run_id))
    say(f"Asked every worker to stop run {run_id}, if it is under way.")

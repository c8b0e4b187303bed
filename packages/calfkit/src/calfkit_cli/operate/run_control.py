"""`ck approvals` and `ck cancel`: deciding whether a run goes on."""

from calfkit_cli.output.problems import checking_input
from calfkit_cli.output.steps import request_text
from calfkit_cli.output.terminal import say, show_json, show_table
from calfkit_cli.settings.connection import on_mesh
from calfkit_cli.settings.destination import Destination
from calfkit_core.events import Allow, Deny
from calfkit_core.limits import check_correlation_id


def list_approvals(destination: Destination, as_json: bool) -> None:
    pending = on_mesh(destination, lambda client: client.approvals.list())
    if as_json:
        return show_json(
            [
                {"id": p.id, "correlation_id": p.correlation_id, "agent": p.agent}
                | {"tool": p.request.tool, "detail": p.request.detail}
                for p in pending
            ]
        )
    rows = [
        {"id": p.id, "run": p.correlation_id, "agent": p.agent, "call": request_text(p)}
        for p in pending
    ]
    return show_table(rows, empty="No call is waiting for approval.")


def allow(approval_id: str, destination: Destination) -> None:
    on_mesh(destination, lambda client: client.approvals.resolve(approval_id, Allow()))
    say("Allowed.")


def deny(approval_id: str, reason: str | None, destination: Destination) -> None:
    on_mesh(destination, lambda client: client.approvals.resolve(approval_id, Deny(reason)))
    say("Denied.")


def cancel(run_id: str, destination: Destination) -> None:
    with checking_input():
        run_id = check_correlation_id(run_id.strip())
    on_mesh(destination, lambda client: client.cancel(run_id))
    say(f"Asked every worker to stop run {run_id}, if it is under way.")

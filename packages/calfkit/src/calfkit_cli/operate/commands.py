"""The commands under `ck topics`, `ck runs`, `ck approvals` and `ck deadletters`."""

from pathlib import Path
from typing import Annotated

import typer

from calfkit_cli.settings.destination import set_up
from calfkit_cli.settings.options import AppDir, EnvFile, Host, Json, NamespaceName, group

topics = group("List, create and prune topics.", lists_by_default=True)
runs = group("List runs, and resume those that failed.", lists_by_default=True)
approvals = group("List and settle the calls that wait for a person.", lists_by_default=True)
deadletters = group("List and replay the records that no node handled.", lists_by_default=True)

_Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TARGET]...", help="Nodes, as for ck run. Default: none."),
]
_ApprovalId = Annotated[str, typer.Argument(metavar="ID", help="An id from `ck approvals`.")]
_By = Annotated[
    str | None, typer.Option(metavar="NAME", help="Who decides. Default: your login name.")
]
_Agent = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only runs that began at this agent.")
]
_Status = Annotated[
    str | None,
    typer.Option(
        "--status", metavar="STATUS", help="running, waiting, completed, failed or cancelled."
    ),
]
_Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Only runs that began since 30m, 2h or 7d ago, or a time."),
]


@topics.command("list")
def list_topics(
    targets: _Targets = None,
    namespace: NamespaceName = None,
    app_dir: AppDir = Path(),
    env_file: EnvFile = None,
    as_json: Json = False,
) -> None:
    """List topics with the settings that they need. It contacts no broker."""
    destination = set_up(None, namespace, env_file)
    from calfkit_cli.operate.topics import list_topics

    list_topics(targets or [], app_dir, destination, as_json)


@topics.command()
def provision(
    targets: _Targets = None,
    host: Host = None,
    namespace: NamespaceName = None,
    app_dir: AppDir = Path(),
    env_file: EnvFile = None,
) -> None:
    """Create those of the topics that are missing."""
    destination = set_up(host, namespace, env_file)
    from calfkit_cli.operate.topics import provision

    provision(targets or [], app_dir, destination)


@topics.command()
def prune(
    silent_for: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="How long a client must be silent. Default: 600."),
    ] = None,
    host: Host = None,
    namespace: NamespaceName = None,
) -> None:
    """Delete the inboxes that killed clients have left behind."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.topics import prune

    prune(silent_for, destination)


@runs.command("list")
def list_runs(
    agent: _Agent = None,
    status: _Status = None,
    since: _Since = None,
    limit: Annotated[int, typer.Option(min=1, metavar="COUNT", help="How many at most.")] = 100,
    host: Host = None,
    namespace: NamespaceName = None,
    as_json: Json = False,
) -> None:
    """List runs, newest first, whoever started them."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.runs import Filters, list_runs

    list_runs(Filters.parse(agent, status, since, limit), destination, as_json)


@runs.command()
def resume(
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="Failed runs. Or else choose them with filters."),
    ] = None,
    agent: _Agent = None,
    status: _Status = None,
    since: _Since = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="COUNT", help="Only the newest. Default: all.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask at a terminal.")] = False,
    host: Host = None,
    namespace: NamespaceName = None,
    as_json: Json = False,
) -> None:
    """Go on with failed runs from the step that failed. It does not wait for them."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.runs import Filters, resume_runs

    filters = Filters.parse(agent, status, since, limit)
    resume_runs(ids or [], filters, destination, ask=not yes, as_json=as_json)


@approvals.command("list")
def list_approvals(
    host: Host = None, namespace: NamespaceName = None, as_json: Json = False
) -> None:
    """List the calls that wait, oldest first."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.run_control import list_approvals

    list_approvals(destination, as_json)


@approvals.command()
def allow(
    approval_id: _ApprovalId,
    args: Annotated[
        str | None, typer.Option(metavar="JSON", help="All its arguments, in place of the model's.")
    ] = None,
    by: _By = None,
    host: Host = None,
    namespace: NamespaceName = None,
) -> None:
    """Let a call run."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.run_control import allow

    allow(approval_id, by, args, destination)


@approvals.command()
def deny(
    approval_id: _ApprovalId,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What the model is told.")
    ] = None,
    by: _By = None,
    host: Host = None,
    namespace: NamespaceName = None,
) -> None:
    """Refuse a call."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.run_control import deny

    deny(approval_id, reason, by, destination)


@deadletters.command("list")
def list_dead_letters(
    host: Host = None, namespace: NamespaceName = None, as_json: Json = False
) -> None:
    """List dead letters, oldest first."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.deadletters import list_dead_letters

    list_dead_letters(destination, as_json)


@deadletters.command()
def replay(
    ids: Annotated[list[int], typer.Argument(metavar="ID...", help="Ids from `ck deadletters`.")],
    host: Host = None,
    namespace: NamespaceName = None,
) -> None:
    """Give records to their nodes again."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.deadletters import replay_dead_letters

    replay_dead_letters(ids, destination)

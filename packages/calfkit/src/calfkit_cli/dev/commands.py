"""The commands under `ck dev`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calfkit_cli.settings.destination import Destination, set_up
from calfkit_cli.settings.options import (
    AgentName,
    AppDir,
    ConversationId,
    EnvFile,
    Host,
    Json,
    MaxWorkers,
    NamespaceName,
    Targets,
    group,
)

if TYPE_CHECKING:
    from calfkit_cli.dev.mesh import DevMesh

dev = group("Develop on a local broker, started when needed.")
mesh = group("Start and stop the local broker.")
dev.add_typer(mesh, name="mesh")

_Names = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME]...", help="Workers, by a target or a node. Default: all."),
]


def _mesh_at(
    host: str | None,
    namespace: str | None = "",
    env_file: Path | None = None,
    app_dir: Path = Path(),
) -> "DevMesh":
    destination = set_up(host, namespace, env_file)
    from calfkit_cli.dev.mesh import DevMesh

    return DevMesh(destination, app_dir)


@dev.command()
def run(
    targets: Targets,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Return once they are serving.")
    ] = False,
    no_console: Annotated[bool, typer.Option("--no-console", help="Start no console.")] = False,
    host: Host = None,
    namespace: NamespaceName = None,
    max_workers: MaxWorkers = 32,
    app_dir: AppDir = Path(),
    env_file: EnvFile = None,
) -> None:
    """Serve nodes, creating their topics and reloading on each edit, with a console."""
    from calfkit_cli.run.job import Job

    job = Job(
        targets=targets,
        app_dir=str(app_dir.resolve()),
        env_file=str(env_file) if env_file else None,
        provision=True,
        max_workers=max_workers,
    )
    _mesh_at(host, namespace, env_file, app_dir).run(
        job, detach=detach, with_console=not no_console
    )


@dev.command()
def chat(
    name: AgentName = None,
    conversation: ConversationId = None,
    host: Host = None,
    namespace: NamespaceName = None,
) -> None:
    """Talk to an agent, as `ck chat` does."""
    _mesh_at(host, namespace).ensure_broker()
    from calfkit_cli.chat.conversation import chat

    chat(name, conversation, Destination(host, namespace))


@dev.command()
def status(host: Host = None, namespace: NamespaceName = None, as_json: Json = False) -> None:
    """Show the broker, the console, and the workers that `ck dev run` started."""
    _mesh_at(host, namespace).show_status(as_json)


@dev.command()
def logs(
    names: _Names = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing until Ctrl-C.")
    ] = False,
    host: Host = None,
    namespace: NamespaceName = None,
) -> None:
    """Print what detached workers have written."""
    _mesh_at(host, namespace).show_logs(names or [], follow)


@dev.command()
def stop(names: _Names = None, host: Host = None, namespace: NamespaceName = None) -> None:
    """Stop workers, and leave the broker running."""
    _mesh_at(host, namespace).stop_workers(names or [])


@dev.command()
def down(host: Host = None) -> None:
    """Stop the workers of every namespace, and the broker if `ck dev` started it."""
    local = _mesh_at(host)
    local.stop_every_worker()
    local.stop_broker()


@mesh.command("start")
def start_mesh(host: Host = None) -> None:
    """Start the broker, unless one is running."""
    local = _mesh_at(host)
    if not local.ensure_broker():
        local.show_broker(as_json=False)


@mesh.command("stop")
def stop_mesh(host: Host = None) -> None:
    """Stop the broker if `ck dev` started it. Its records are lost."""
    _mesh_at(host).stop_broker()


@mesh.command("status")
def mesh_status(host: Host = None, as_json: Json = False) -> None:
    """Show the broker. Exit with 1 if none is running."""
    if not _mesh_at(host).show_broker(as_json):
        raise typer.Exit(1)


@mesh.command("restart")
def restart_mesh(host: Host = None) -> None:
    """Replace the broker with an empty one, and reload the workers."""
    _mesh_at(host).restart_broker()

"""The commands of `ck`. Each imports what it needs when it runs, which keeps `ck --help` quick."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from calfkit_cli.dev.commands import dev
from calfkit_cli.operate.commands import approvals, deadletters, runs, topics
from calfkit_cli.output.problems import UsageProblem, reported
from calfkit_cli.settings.destination import export_namespace, set_up
from calfkit_cli.settings.environment import load_env
from calfkit_cli.settings.options import (
    AgentName,
    AppDir,
    ConversationId,
    EnvFile,
    Host,
    Json,
    MaxWorkers,
    NamespaceName,
    RunId,
    Targets,
    group,
)

app = group("Run LLM agents and their tools as durable services over Kafka. Try `ck demo` first.")


def main() -> None:
    # Python has `None` for a stdin that was closed, as by `<&-`.
    sys.stdin = sys.stdin or open(os.devnull)  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with reported():
        try:
            app(prog_name="ck")
        finally:
            _flush_stdout()


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        # Python would try again as it exits, and print the failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("ck", version("calfkit-core"))
        raise typer.Exit


@app.callback()
def _top(
    ctx: typer.Context,
    host: Host = None,
    namespace: NamespaceName = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    if host is not None and ctx.invoked_subcommand == "demo":
        raise UsageProblem("The demo starts a broker of its own. Leave --host out.")


@app.command()
def demo(
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="What to ask. It needs --model.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="PROVIDER:NAME", help="A real model, from openai, anthropic or ollama."
        ),
    ] = None,
    console: Annotated[
        bool, typer.Option("--console", help="Serve a small shop, to try the web console on.")
    ] = False,
    namespace: NamespaceName = None,
) -> None:
    """Watch a run survive a crash. It needs no key, network or broker."""
    export_namespace(namespace)
    if console:
        from calfkit_cli.serve.listening import require_server

        if prompt is not None or model is not None:
            raise UsageProblem("The shop of --console is scripted. Leave out a prompt and --model.")
        require_server()
        from calfkit_cli.demo.console import demo_console

        return demo_console()
    if model is not None:
        load_env()
    from calfkit_cli.demo.story import demo

    return demo(prompt, model)


@app.command()
def run(
    targets: Targets,
    host: Host = None,
    namespace: NamespaceName = None,
    provision: Annotated[
        bool, typer.Option("--provision", help="Create your own topics when they are missing.")
    ] = False,
    max_workers: MaxWorkers = 32,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file or .env changes.")
    ] = False,
    app_dir: AppDir = Path(),
    env_file: EnvFile = None,
    group_id: Annotated[
        str | None, typer.Option(metavar="GROUP", help="One consumer group for all the nodes.")
    ] = None,
    enable_idempotence: Annotated[
        bool, typer.Option("--enable-idempotence", help="Use idempotent producers.")
    ] = False,
    health_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, metavar="PORT", help="Answer /live and /ready over HTTP."),
    ] = None,
    health_host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Where to answer them. Default: every interface."),
    ] = None,
) -> None:
    """Serve nodes until Ctrl-C or SIGTERM."""
    from calfkit_cli.run.job import Job

    if health_host is not None and health_port is None:
        raise UsageProblem("--health-host needs a --health-port.")
    job = Job(
        targets=targets,
        host=host,
        namespace=namespace,
        app_dir=str(app_dir),
        env_file=str(env_file) if env_file else None,
        provision=provision,
        max_workers=max_workers,
        group_id=group_id,
        idempotent=enable_idempotence,
        health_port=health_port,
        health_host=health_host and health_host.strip(),
    )
    if reload:
        from calfkit_cli.run.reloading import supervise

        supervise(job)
    else:
        from calfkit_cli.run.serving import serve

        serve(job)


@app.command()
def serve(
    bind: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to listen.")
    ] = "127.0.0.1:8000",
    target: Annotated[
        str | None,
        typer.Option("--app", metavar="TARGET", help="An app of your own, as module:attr."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name that the server goes by. Repeat for more."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="A site whose pages may call it. Repeat for more."),
    ] = None,
    host: Host = None,
    namespace: NamespaceName = None,
    app_dir: AppDir = Path(),
    env_file: EnvFile = None,
) -> None:
    """Serve the mesh over HTTP, with its web console."""
    destination = set_up(host, namespace, env_file)
    from calfkit_cli.serve.command import Sites, serve_app, serve_mesh

    sites = Sites(allow_host or [], allow_origin or [])
    if target is None:
        serve_mesh(bind, sites, destination, app_dir)
    else:
        serve_app(bind, target, sites, host, app_dir)


@app.command()
def chat(
    name: AgentName = None,
    conversation: ConversationId = None,
    host: Host = None,
    namespace: NamespaceName = None,
) -> None:
    """Talk to an agent. Ctrl-C cancels a run, and /exit or Ctrl-D leaves."""
    destination = set_up(host, namespace)
    from calfkit_cli.chat.conversation import chat

    chat(name, conversation, destination)


@app.command()
def call(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The agent.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask, or - for stdin.")],
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", metavar="PATH", help="A file to send with it. Repeat for more."),
    ] = None,
    host: Host = None,
    namespace: NamespaceName = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Stop waiting after this long. The run goes on."),
    ] = None,
) -> None:
    """Ask an agent once, and print its answer."""
    destination = set_up(host, namespace)
    from calfkit_cli.chat.call import call

    call(name, prompt, files or [], destination, timeout)


@app.command()
def ls(host: Host = None, namespace: NamespaceName = None, as_json: Json = False) -> None:
    """List the nodes that are served or called, with their replicas and lag."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.nodes import list_nodes

    list_nodes(destination, as_json)


@app.command()
def trace(
    run_id: RunId,
    inbox: Annotated[
        str | None,
        typer.Option(
            metavar="TOPIC", help="Its client's inbox_topic, if the run is not in the index."
        ),
    ] = None,
    host: Host = None,
    namespace: NamespaceName = None,
    as_json: Json = False,
) -> None:
    """Draw a run as a tree, with its prompt, steps, timings, cost and outcome."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.trace import trace

    trace(run_id, inbox, destination, as_json)


@app.command()
def cancel(run_id: RunId, host: Host = None, namespace: NamespaceName = None) -> None:
    """Stop a run, wherever it has got to."""
    destination = set_up(host, namespace)
    from calfkit_cli.operate.run_control import cancel

    cancel(run_id, destination)


app.add_typer(dev, name="dev")
app.add_typer(topics, name="topics")
app.add_typer(runs, name="runs")
app.add_typer(approvals, name="approvals")
app.add_typer(deadletters, name="deadletters")

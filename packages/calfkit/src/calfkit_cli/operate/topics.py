"""`ck topics`: the topics that nodes need, and the inboxes that nobody does."""

from pathlib import Path
from typing import Any

from calfkit_cli.output.problems import Problem, checking_input
from calfkit_cli.output.terminal import say, show_json, show_table
from calfkit_cli.output.text import counted
from calfkit_cli.settings.connection import INBOX, connect, on_mesh
from calfkit_cli.settings.destination import Destination
from calfkit_cli.settings.targets import load_nodes
from calfkit_client.broker.transport import ProvisionReport
from calfkit_client.client import Client, connection_of
from calfkit_client.inbox.leases import SILENT_FOR
from calfkit_client.provisioner import TopicProvisioner, topics_for_nodes
from calfkit_core.formats import topics
from calfkit_core.limits import check_seconds


def list_topics(targets: list[str], app_dir: Path, destination: Destination, as_json: bool) -> None:
    connection = connection_of(connect(destination, app_dir=app_dir))
    listed: list[dict[str, Any]] = [
        {
            "topic": connection.namespace.topic(spec.name),
            "partitions": spec.partitions,
            "replicas": spec.replicas,
            "settings": spec.configs,
        }
        for spec in map(connection.topics.spec, _topics_of(targets, app_dir))
    ]
    if as_json:
        return show_json(listed)
    for row in listed:
        row["replicas"] = row["replicas"] or "up to 3"
        row["settings"] = " ".join(f"{name}={value}" for name, value in row["settings"].items())
    return show_table(listed, empty="")


def provision(targets: list[str], app_dir: Path, destination: Destination) -> None:
    wanted = _topics_of(targets, app_dir)

    async def create(client: Client) -> ProvisionReport:
        report = await TopicProvisioner(client).provision(wanted)
        for topic in report.created:
            say(f"Created {connection_of(client).namespace.topic(topic)}")
        return report

    report = on_mesh(destination, create, app_dir)
    say(f"{counted(len(report.created), 'topic')} created, {len(report.existing)} there already.")
    if report.unauthorized:
        refused = ", ".join(report.unauthorized)
        raise Problem(f"This user may not create {refused}. Grant it Create on them.")


def prune(silent_for: float | None, destination: Destination) -> None:
    with checking_input():
        check_seconds("--silent-for", silent_for)

    async def remove(client: Client) -> list[str]:
        connection = connection_of(client)
        removed = await connection.leases.remove_abandoned(silent_for or SILENT_FOR)
        return list(map(connection.namespace.topic, removed))

    for topic in (removed := on_mesh(destination, remove)):
        say(f"Deleted {topic}")
    say(f"{counted(len(removed), 'topic')} deleted.")


def _topics_of(targets: list[str], app_dir: Path) -> list[str]:
    own = topics_for_nodes(load_nodes(targets, app_dir)) if targets else []
    of_clients = topics.INBOX_LEASES, topics.CONVERSATIONS, INBOX
    return list(dict.fromkeys([*own, *topics.SHARED, *topics.RUN_INDEX, *of_clients]))

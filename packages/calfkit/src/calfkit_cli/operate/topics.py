"""`ck topics`: the topics that nodes need."""

from pathlib import Path
from typing import Any

from calfkit_cli.output.problems import Problem
from calfkit_cli.output.terminal import say, show_json, show_table
from calfkit_cli.output.text import counted
from calfkit_cli.settings.connection import INBOX, connect, on_mesh
from calfkit_cli.settings.targets import load_nodes
from calfkit_client.client import connection_of
from calfkit_client.provisioner import TopicProvisioner, topics_for_nodes
from calfkit_core.formats import topics


def list_topics(targets: list[str], app_dir: Path, as_json: bool) -> None:
    connection = connection_of(connect(None, app_dir=app_dir))
    specs = map(connection.topics.spec, _topics_of(targets, app_dir))
    listed: list[dict[str, Any]] = [
        {"topic": s.name, "partitions": s.partitions, "replicas": s.replicas, "settings": s.configs}
        for s in specs
    ]
    if as_json:
        return show_json(listed)
    for row in listed:
        row["replicas"] = row["replicas"] or "up to 3"
        row["settings"] = " ".join(f"{name}={value}" for name, value in row["settings"].items())
    return show_table(listed, empty="")


def provision(targets: list[str], app_dir: Path, host: str | None) -> None:
    wanted = _topics_of(targets, app_dir)
    report = on_mesh(host, lambda client: TopicProvisioner(client).provision(wanted), app_dir)
    for topic in report.created:
        say(f"Created {topic}")
    say(f"{counted(len(report.created), 'topic')} created, {len(report.existing)} there already.")
    if report.unauthorized:
        refused = ", ".join(report.unauthorized)
        raise Problem(f"This user may not create {refused}. Grant it Create on them.")


def _topics_of(targets: list[str], app_dir: Path) -> list[str]:
    own = topics_for_nodes(load_nodes(targets, app_dir)) if targets else []
    return list(dict.fromkeys([*own, *topics.SHARED, INBOX]))

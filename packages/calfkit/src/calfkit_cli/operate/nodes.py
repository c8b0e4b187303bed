"""`ck ls`: who is serving, and who is called but not served."""

from typing import Any

from calfkit_cli.output.terminal import show_json, show_table
from calfkit_cli.output.text import one_line, utc_text
from calfkit_cli.settings.connection import on_mesh
from calfkit_cli.settings.destination import Destination
from calfkit_client.client import connection_of
from calfkit_client.survey.nodes import NodeState, survey_nodes

_UNSERVED = "No worker serves it. Start one, or check its name."


def list_nodes(destination: Destination, as_json: bool) -> None:
    nodes = on_mesh(destination, lambda client: survey_nodes(connection_of(client)))
    if as_json:
        return show_json(list(map(_as_json, nodes)))
    has_ticks = any(node.next_tick for node in nodes)
    rows = [
        _basics(node)
        | ({"next tick": _next_tick(node)} if has_ticks else {})
        | {"description": one_line(node.description or "", 60) if node.replicas else _UNSERVED}
        for node in nodes
    ]
    start = destination.command("run", "app.py:nodes")
    return show_table(rows, empty=f"No node is online. Start one with `{start}`.")


def _basics(node: NodeState) -> dict[str, Any]:
    return {"name": node.topics.name, "kind": node.kind, "replicas": node.replicas, "lag": node.lag}


def _as_json(node: NodeState) -> dict[str, Any]:
    rest = {"group": node.group, "description": node.description, "next_tick": _next_tick(node)}
    return _basics(node) | rest


def _next_tick(node: NodeState) -> str | None:
    return utc_text(node.next_tick) if node.next_tick else None

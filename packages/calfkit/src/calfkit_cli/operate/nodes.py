"""`ck ls`: who is serving, and who is called but not served."""

import asyncio
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from calfkit_cli.operate.lag import LagMeter
from calfkit_cli.output.terminal import show_json, show_table
from calfkit_cli.output.text import one_line
from calfkit_cli.settings.connection import kafka_of, on_mesh
from calfkit_cli.settings.destination import Destination
from calfkit_client.client import Client, connection_of
from calfkit_core.formats.rows import Heartbeat, TickRule
from calfkit_core.formats.topics import NodeTopics
from calfkit_worker.contract.timetable import next_tick

_UNSERVED = "No worker serves it. Start one, or check its name."


@dataclass(frozen=True)
class _Listed:
    name: str
    kind: str
    replicas: int
    lag: int | None
    group: str | None = None
    description: str | None = None
    next_tick: str | None = None


def list_nodes(destination: Destination, as_json: bool) -> None:
    nodes = sorted(on_mesh(destination, _nodes), key=lambda node: (node.kind, node.name))
    if as_json:
        return show_json(list(map(asdict, nodes)))
    has_ticks = any(node.next_tick for node in nodes)
    rows = [
        {"name": node.name, "kind": node.kind, "replicas": node.replicas, "lag": node.lag}
        | ({"next tick": node.next_tick} if has_ticks else {})
        | {"description": one_line(node.description or "", 60) if node.replicas else _UNSERVED}
        for node in nodes
    ]
    start = destination.command("run", "app.py:nodes")
    return show_table(rows, empty=f"No node is online. Start one with `{start}`.")


def _next_tick(rule: TickRule, now: float) -> str | None:
    try:
        return datetime.fromtimestamp(next_tick(rule, now), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    except (ValueError, OverflowError, OSError):  # Its worker may know a zone that is unknown here.
        return None


async def _nodes(client: Client) -> list[_Listed]:
    connection = connection_of(client)
    directory, namespace = connection.directory, connection.namespace
    live: dict[NodeTopics, list[Heartbeat]] = {}
    for table in (directory.agents, directory.capabilities):
        await table.sync()
        for heartbeat in directory.replicas(table):
            live.setdefault(NodeTopics.of(heartbeat.kind, heartbeat.name), []).append(heartbeat)
    meter = await LagMeter.open(kafka_of(client), namespace)

    async def served(node: NodeTopics, replicas: list[Heartbeat]) -> _Listed:
        newest = replicas[-1]
        group = newest.group or node.group
        lag = await meter.lag(node, group)
        tick = _next_tick(newest.ticks, connection.transport.now()) if newest.ticks else None
        return _Listed(
            newest.name,
            newest.kind,
            len(replicas),
            lag,
            namespace.group(group),
            newest.description,
            tick,
        )

    listed = await asyncio.gather(*(served(node, replicas) for node, replicas in live.items()))
    backlogs = await meter.backlogs([node for node in meter.nodes() if node not in live])
    return listed + [_Listed(node.name, node.kind, 0, n) for node, n in backlogs.items() if n]

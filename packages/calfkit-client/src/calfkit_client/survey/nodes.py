"""Who is serving, and who is called but not served."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime

from calfkit_client.connection import Connection
from calfkit_client.survey.lag import LagMeter
from calfkit_client.ticks import next_tick
from calfkit_core.formats.rows import Heartbeat, TickRule
from calfkit_core.formats.topics import NodeTopics


@dataclass(frozen=True)
class NodeState:
    topics: NodeTopics
    replicas: int = 0
    lag: int | None = None
    """The records that it has not finished, if this user may know."""
    newest: Heartbeat | None = None
    group: str | None = None
    next_tick: datetime | None = None

    @property
    def kind(self) -> str:
        return (self.newest or self.topics).kind

    @property
    def description(self) -> str | None:
        return self.newest.description if self.newest else None


async def survey_nodes(connection: Connection) -> list[NodeState]:
    """List the nodes that are served, and those that calls are waiting for."""
    directory, namespace = connection.directory, connection.namespace
    live: dict[NodeTopics, list[Heartbeat]] = {}
    for table in (directory.agents, directory.capabilities):
        await table.sync()
        for heartbeat in directory.replicas(table):
            live.setdefault(NodeTopics.of(heartbeat.kind, heartbeat.name), []).append(heartbeat)
    meter = await LagMeter.open(connection.broker, namespace)

    async def served(node: NodeTopics, replicas: list[Heartbeat]) -> NodeState:
        newest = replicas[-1]
        group = newest.group or node.group
        lag = await meter.lag(node, group)
        tick = _next_tick(newest.ticks, connection.transport.now()) if newest.ticks else None
        return NodeState(node, len(replicas), lag, newest, namespace.group(group), tick)

    nodes = await asyncio.gather(*(served(node, replicas) for node, replicas in live.items()))
    backlogs = await meter.backlogs([node for node in meter.nodes() if node not in live])
    nodes += [NodeState(node, lag=count) for node, count in backlogs.items() if count]
    return sorted(nodes, key=lambda node: (node.kind, node.topics.name))


def _next_tick(rule: TickRule, now: float) -> datetime | None:
    try:
        return datetime.fromtimestamp(next_tick(rule, now), UTC)
    except (ValueError, OverflowError, OSError):  # Its worker may know a zone that is unknown here.
        return None

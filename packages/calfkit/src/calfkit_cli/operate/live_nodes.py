"""`ck ls`: who is serving, and how far behind."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

import aiokafka
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from calfkit_cli.output.terminal import show_json, show_table
from calfkit_cli.output.text import one_line
from calfkit_cli.settings.connection import kafka_of, on_mesh
from calfkit_client.broker.kafka.profile import PROFILES
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import Client, connection_of
from calfkit_core.exceptions import CalfkitError
from calfkit_core.formats import topics as names
from calfkit_core.formats.rows import Heartbeat
from calfkit_worker.triggers.forwarder import forwarding_group

_AT_ONCE = 16
_LAG_SECONDS = 15


def list_nodes(host: str | None, as_json: bool) -> None:
    nodes = on_mesh(host, _live_nodes)
    if as_json:
        return show_json(nodes)
    rows = [
        {name: node[name] for name in ("name", "kind", "replicas", "lag")}
        | {"description": one_line(node["description"] or "", 60)}
        for node in nodes
    ]
    return show_table(rows, empty="No node is online. Start one with `ck run app.py:nodes`.")


async def _live_nodes(client: Client) -> list[dict[str, Any]]:
    async with AsyncExitStack() as stack:
        directory = connection_of(client).directory
        nodes: dict[tuple[str, str], list[Heartbeat]] = {}
        for table in (directory.agents, directory.capabilities):
            await table.sync()
            for heartbeat in directory.replicas(table):
                nodes.setdefault((heartbeat.kind, heartbeat.name), []).append(heartbeat)
        admin = AIOKafkaAdminClient(**kafka_of(client).options.admin())
        stack.push_async_callback(admin.close)
        await admin.start()
        meter = _LagMeter(client, admin, await admin.describe_topics())
        ordered = [nodes[key] for key in sorted(nodes)]
        lags = await asyncio.gather(*(meter.lag(replicas[-1]) for replicas in ordered))
    return [
        {
            "name": replicas[-1].name,
            "kind": replicas[-1].kind,
            "replicas": len(replicas),
            "lag": lag,
            "group": replicas[-1].group,
            "description": replicas[-1].description,
        }
        for replicas, lag in zip(ordered, lags, strict=True)
    ]


class _LagMeter:
    def __init__(
        self, client: Client, admin: AIOKafkaAdminClient, listed: Sequence[Mapping[str, Any]]
    ) -> None:
        self._transport = kafka_of(client)
        self._admin = admin
        self._sizes = {topic["topic"]: len(topic["partitions"]) for topic in listed}
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def lag(self, node: Heartbeat) -> int | None:
        """Count the records that it has not finished. `None` if this user may not know."""
        own, group = names.NodeTopics.of(node.kind, node.name), node.group or node.name
        try:
            async with self._turns, asyncio.timeout(_LAG_SECONDS):
                private = self._partitions([own.input, own.returns])
                done = dict.fromkeys(private, 0) | await self._committed(group, private)
                done |= await self._forwarded(group, node.name)
                spans = await asyncio.gather(*map(self._transport.offsets, done))
        except (CalfkitError, KafkaError, TimeoutError):
            return None
        behind = zip(spans, done.values(), strict=True)
        return sum(len(range(max(span.start, offset), span.stop)) for span, offset in behind)

    async def _forwarded(self, group: str, name: str) -> dict[TopicPartition, int]:
        """Nothing lists a node's public topics but the commits of the group that reads them."""
        # Kafka gives all of a group's commits when asked for none. Tansu must be asked for each.
        public = None
        if self._transport._profile is PROFILES["tansu"]:
            public = self._partitions(list(self._sizes))
        done = await self._committed(forwarding_group(group, name), public)
        return {partition: at for partition, at in done.items() if partition.topic in self._sizes}

    async def _committed(
        self, group: str, partitions: list[TopicPartition] | None
    ) -> dict[TopicPartition, int]:
        asked = partitions and [aiokafka.TopicPartition(*partition) for partition in partitions]
        found = await self._admin.list_consumer_group_offsets(group, partitions=asked)
        return {TopicPartition(*p): at.offset for p, at in found.items() if at.offset >= 0}

    def _partitions(self, topics: list[str]) -> list[TopicPartition]:
        return [TopicPartition(t, n) for t in topics for n in range(self._sizes.get(t, 0))]

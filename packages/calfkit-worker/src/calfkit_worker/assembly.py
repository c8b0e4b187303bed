"""Brings a worker's parts up in order, and takes them down in reverse."""

import asyncio
import inspect
from collections import ChainMap
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from calfkit_client.broker.kafka.closing import close_quickly
from calfkit_client.broker.kafka.transport import KafkaTransport
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.connection import Connection
from calfkit_core.formats import topics as names
from calfkit_worker import lifecycle
from calfkit_worker.config import ControlPlaneConfig, FanoutConfig
from calfkit_worker.contract.node import Node, node_of
from calfkit_worker.health import Problems, names_of
from calfkit_worker.lifecycle import Lifecycle
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.runtime.host import NodeHost
from calfkit_worker.runtime.hosted_node import HostedNode, Services
from calfkit_worker.scheduling.quarantine import Quarantine
from calfkit_worker.scheduling.scheduler import Pool
from calfkit_worker.services.control import RunControl
from calfkit_worker.services.indexer import Indexer
from calfkit_worker.services.outbox import Outbox
from calfkit_worker.services.presence import Presence
from calfkit_worker.services.topic_keeper import TopicKeeper
from calfkit_worker.tasks import all_of
from calfkit_worker.triggers.bookmarks import Bookmarks
from calfkit_worker.triggers.forwarder import Forwarder
from calfkit_worker.upkeep.progress import troubles_of
from calfkit_worker.upkeep.rounds import routine_checks

if TYPE_CHECKING:
    from faststream.kafka import KafkaBroker


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that a worker was told."""

    name: str
    connection: Connection
    directory_connection: Connection
    """The same one, unless the directory is kept on another cluster."""
    control_plane: ControlPlaneConfig
    fanout: FanoutConfig
    max_workers: int
    group_id: str | None
    public_from_start: bool

    def group_of(self, node: Node) -> str:
        return self.group_id or node.topics.group


@asynccontextmanager
async def running(
    plan: Plan, worker: Lifecycle, definitions: Sequence[BaseNodeDef], problems: Problems
) -> AsyncIterator[None]:
    nodes = [node_of(definition) for definition in definitions]
    async with AsyncExitStack() as stack:
        shared: dict[str, Any] = {}
        resources: dict[Lifecycle, Any] = {
            worker: shared,
            **{n: ChainMap({}, shared) for n in definitions},
        }
        for owner, held in resources.items():
            await stack.enter_async_context(lifecycle.resources_of(owner, held))
        services, keepers = await stack.enter_async_context(_connected(plan, nodes, problems))
        hosted_nodes = []
        for node, definition in zip(nodes, definitions, strict=True):
            group = plan.group_of(node)
            announce = partial(services.presence.announce, node, group)
            opened = await stack.enter_async_context(node.hosted(announce))
            held = MappingProxyType(resources[definition])
            hosted_nodes.append(
                HostedNode(services, node, group, held, opened, Pool(plan.max_workers))
            )
        kafka, broker = plan.connection.broker, None
        if isinstance(kafka, KafkaTransport) and any(map(lifecycle.has_serving_hooks, resources)):
            broker = await stack.enter_async_context(_broker(kafka))
        await stack.enter_async_context(_serving(plan, services, keepers, hosted_nodes, problems))
        for owner, held in resources.items():
            await stack.enter_async_context(lifecycle.serving(owner, held, broker))
        yield


@asynccontextmanager
async def _connected(
    plan: Plan, nodes: Sequence[Node], problems: Problems
) -> AsyncIterator[tuple[Services, list[TopicKeeper]]]:
    """Also gives a keeper for each cluster, the first for the one that the runs are on."""
    connection, elsewhere = plan.connection, plan.directory_connection
    transport, topics, retry = connection.transport, connection.topics, BrokerRetry()
    outbox = Outbox(transport, topics, retry)
    services = Services(
        namespace=connection.namespace,
        transport=transport,
        topics=topics,
        retry=retry,
        outbox=outbox,
        indexer=Indexer(connection, outbox, problems),
        control=RunControl(connection, retry, problems),
        spreads=connection.spreads,
        presence=Presence(elsewhere, plan.control_plane, retry, problems, plan.name),
        quarantine=Quarantine(),
        fanout=plan.fanout,
        max_workers=plan.max_workers,
    )
    shared = [names.CANCELLATIONS, names.APPROVALS, names.DEAD_LETTERS]
    directory = [names.AGENTS, names.CAPABILITIES]
    if elsewhere is connection:
        connections = [connection]
        keepers = [TopicKeeper(transport, topics, problems, nodes, shared + directory)]
    else:
        connections = [connection, elsewhere]
        keepers = [
            TopicKeeper(transport, topics, problems, nodes, shared),
            TopicKeeper(elsewhere.transport, elsewhere.topics, problems, [], directory),
        ]
    keepers[-1].listeners.append(services.presence.on_topic_lost)
    transports = [each.transport for each in connections]
    problems.sources.append(partial(troubles_of, transports, retry, names_of(nodes)))
    try:
        for each, keeper in zip(transports, keepers, strict=True):
            await each.start()
            await keeper.prepare()
        await all_of(
            [part.open(nodes) for part in (services.control, services.presence, services.indexer)]
        )
        yield services, keepers
    finally:
        await asyncio.gather(outbox.close(), services.indexer.close(), services.control.close())
        await asyncio.gather(*(each.close() for each in connections))


@asynccontextmanager
async def _serving(
    plan: Plan,
    services: Services,
    keepers: Sequence[TopicKeeper],
    hosted_nodes: list[HostedNode],
    problems: Problems,
) -> AsyncIterator[None]:
    timeout = plan.control_plane.catchup_timeout
    bookmarks = Bookmarks(services.transport, services.topics, problems, timeout)
    hosts = [NodeHost(hosted, keepers[0], problems) for hosted in hosted_nodes]
    forwarders = [
        Forwarder(host.hosted, host.load, bookmarks, problems)
        for host in hosts
        if host.hosted.node.public_topics
    ]
    try:
        if forwarders:
            await bookmarks.open([forwarder.hosted.node for forwarder in forwarders])
        async with services.presence.appearing({each.node: each.group for each in hosted_nodes}):
            forwarding = [each.start(from_start=plan.public_from_start) for each in forwarders]
            await all_of([*(host.start() for host in hosts), *forwarding])
        async with routine_checks(services, keepers, hosts, forwarders, problems):
            yield
    finally:
        try:
            closing = [forwarder.close() for forwarder in forwarders]
            await asyncio.gather(*(h.drain() for h in hosts), services.presence.vanish(), *closing)
        finally:
            await asyncio.gather(*(host.close() for host in hosts), bookmarks.close())


@asynccontextmanager
async def _broker(transport: KafkaTransport) -> AsyncIterator["KafkaBroker"]:
    from faststream.kafka import KafkaBroker  # It is slow to import, and few workers need it.

    options = transport.options
    accepted = inspect.signature(KafkaBroker).parameters
    settings = {name: value for name, value in options.producer().items() if name in accepted}
    broker = KafkaBroker(security=options.security, logger=None, **settings)
    try:
        await broker.start()
        yield broker
    finally:
        await close_quickly(broker.stop())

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

from calfkit_client.kafka.closing import close_quickly
from calfkit_client.kafka.transport import KafkaTransport
from calfkit_client.provisioning import ProvisioningConfig, Topics
from calfkit_client.transport import Transport
from calfkit_core import topics as names
from calfkit_worker import lifecycle
from calfkit_worker.config import ControlPlaneConfig, FanoutConfig
from calfkit_worker.lifecycle import Lifecycle
from calfkit_worker.nodes.node import BaseNodeDef
from calfkit_worker.runtime.control import RunControl
from calfkit_worker.runtime.forwarder import Forwarder
from calfkit_worker.runtime.host import NodeHost
from calfkit_worker.runtime.outbox import Outbox
from calfkit_worker.runtime.patience import Patience
from calfkit_worker.runtime.preflight import prepare_topics
from calfkit_worker.runtime.presence import Presence
from calfkit_worker.runtime.scheduler import Pool, Quarantine
from calfkit_worker.runtime.site import Services, Site
from calfkit_worker.runtime.tasks import all_of

if TYPE_CHECKING:
    from faststream.kafka import KafkaBroker


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that a worker was told."""

    name: str
    transport: Transport
    directory_transport: Transport
    provisioning: ProvisioningConfig | None
    control_plane: ControlPlaneConfig
    fanout: FanoutConfig
    max_workers: int
    group_id: str | None
    public_from_start: bool

    def group_of(self, node: BaseNodeDef) -> str:
        alone = node._kind in ("agent", "node")  # A tool may have an agent's name.
        return self.group_id or (node.node_id if alone else f"{node._kind}.{node.node_id}")


@asynccontextmanager
async def running(
    plan: Plan, worker: Lifecycle, nodes: Sequence[BaseNodeDef]
) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        shared: dict[str, Any] = {}
        resources: dict[Lifecycle, Any] = {
            worker: shared,
            **{n: ChainMap({}, shared) for n in nodes},
        }
        for owner, held in resources.items():
            await stack.enter_async_context(lifecycle.resources_of(owner, held))
        services = await stack.enter_async_context(_connected(plan, nodes))
        sites = []
        for node in nodes:
            group = plan.group_of(node)
            announce = partial(services.presence.announce, node, group)
            hosted = await stack.enter_async_context(node._hosted(announce))
            held = MappingProxyType(resources[node])
            sites.append(Site(services, node, group, held, hosted, Pool(plan.max_workers)))
        broker = None
        if isinstance(plan.transport, KafkaTransport) and any(
            map(lifecycle.has_serving_hooks, resources)
        ):
            broker = await stack.enter_async_context(_broker(plan.transport))
        await stack.enter_async_context(_serving(plan, services, sites))
        for owner, held in resources.items():
            await stack.enter_async_context(lifecycle.serving(owner, held, broker))
        yield


@asynccontextmanager
async def _connected(plan: Plan, nodes: Sequence[BaseNodeDef]) -> AsyncIterator[Services]:
    transport, elsewhere = plan.transport, plan.directory_transport
    topics, patiently = Topics(transport, plan.provisioning), Patience()
    services = Services(
        transport=transport,
        topics=topics,
        patiently=patiently,
        outbox=Outbox(transport, topics, patiently),
        control=RunControl(transport, plan.control_plane, patiently),
        presence=Presence(elsewhere, plan.control_plane, patiently, plan.name),
        quarantine=Quarantine(),
        fanout=plan.fanout,
        max_workers=plan.max_workers,
    )
    shared = [names.CANCELLATIONS, names.APPROVALS, names.DEAD_LETTERS]
    directory = [names.AGENTS, names.CAPABILITIES]
    try:
        await transport.start()
        if elsewhere is transport:
            shared += directory
        else:
            await elsewhere.start()
            await Topics(elsewhere, plan.provisioning).require(directory)
        await prepare_topics(transport, topics, nodes, shared)
        await all_of([services.control.open(nodes), services.presence.open(nodes)])
        yield services
    finally:
        parts = services.outbox, services.control, services.presence
        await asyncio.gather(*(part.close() for part in parts))
        await asyncio.gather(
            transport.close(), *([] if elsewhere is transport else [elsewhere.close()])
        )


@asynccontextmanager
async def _serving(plan: Plan, services: Services, sites: list[Site]) -> AsyncIterator[None]:
    hosts = [NodeHost(site) for site in sites]
    forwarders = [
        Forwarder(host.site, host.load, from_start=plan.public_from_start)
        for host in hosts
        if host.site.node._public_topics()
    ]
    parts: list[NodeHost | Forwarder] = [*hosts, *forwarders]
    try:
        await all_of([part.start() for part in parts])
        await services.presence.appear()
        yield
    finally:
        try:
            closing = [forwarder.close() for forwarder in forwarders]
            await asyncio.gather(*(h.drain() for h in hosts), services.presence.vanish(), *closing)
        finally:
            await asyncio.gather(*(host.close() for host in hosts))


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

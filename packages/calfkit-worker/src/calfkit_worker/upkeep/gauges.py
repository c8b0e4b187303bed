"""Measures what no single step can: how far behind a node is, and what its frames wait for."""

from collections import Counter
from collections.abc import Sequence

from calfkit_client.broker.transport import Transport
from calfkit_core.exceptions import MissingTopicsError
from calfkit_worker import telemetry
from calfkit_worker.runtime.host import NodeHost
from calfkit_worker.telemetry import Labels
from calfkit_worker.triggers.forwarder import Forwarder


class Gauges:
    """Each worker measures the partitions that it owns, so the sum over workers is the whole."""

    def __init__(
        self, transport: Transport, hosts: Sequence[NodeHost], forwarders: Sequence[Forwarder]
    ) -> None:
        self._transport = transport
        self._hosts = hosts
        self._readers: list[NodeHost | Forwarder] = [*hosts, *forwarders]

    async def measure(self) -> None:
        telemetry.waiting_frames.set(self, self._waiting())
        if telemetry.has_sdk():  # It takes requests to the broker.
            telemetry.lag.set(self, await self._lag())

    def close(self) -> None:
        telemetry.waiting_frames.withdraw(self)
        telemetry.lag.withdraw(self)

    def _waiting(self) -> Counter[Labels]:
        counts: Counter[Labels] = Counter()
        for host in self._hosts:
            node = "calfkit.node", host.hosted.node.name
            for partition in host.serving():
                for reason, count in partition.waiting().items():
                    counts[node, ("calfkit.waiting_for", reason)] += count
        return counts

    async def _lag(self) -> Counter[Labels]:
        counts: Counter[Labels] = Counter()
        for reader in self._readers:
            for partition, offset in reader.positions().items():
                try:
                    span = await self._transport.offsets(partition)
                except MissingTopicsError:
                    continue  # A deleted topic holds nothing, and is reported where it is read.
                node = "calfkit.node", reader.hosted.node.name
                topic = "messaging.destination.name", partition.topic
                counts[node, topic] += len(range(max(offset, span.start), span.stop))
        return counts

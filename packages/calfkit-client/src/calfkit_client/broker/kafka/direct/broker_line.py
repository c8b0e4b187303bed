"""A connection to one broker, for the writes and fetches that only it can answer."""

from collections.abc import Mapping
from typing import Any

from aiokafka import errors

from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.kafka.direct.broker_socket import BrokerSocket
from calfkit_client.broker.kafka.line import Line
from calfkit_client.broker.kafka.options import connection_settings


class BrokerLine:
    def __init__(self, cluster: Cluster, broker: int, settings: Mapping[str, Any]) -> None:
        self._cluster = cluster
        self._broker = broker
        self._settings = connection_settings(settings)
        self._line = Line(
            cluster.link, self._new, BrokerSocket.open, BrokerSocket.close, BrokerSocket.is_open
        )

    async def ask(self, request: Any) -> Any:
        if (socket := self._line.current()) is None:
            async with self._cluster.link.deadline():
                socket = await self._line.connect()
        return await socket.send(request)

    async def close(self) -> None:
        await self._line.close()

    def _new(self) -> BrokerSocket:
        if (address := self._cluster.brokers.get(self._broker)) is None:
            raise errors.NodeNotReadyError(f"broker {self._broker} is not up")
        return BrokerSocket(self._cluster.link, address, self._settings)

"""A connection to one broker, for requests that only it can answer."""

from collections.abc import Mapping
from typing import Any

from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection

from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.kafka.line import Line
from calfkit_client.broker.kafka.options import connection_settings
from calfkit_client.broker.urls import host_and_port


class BrokerLine:
    def __init__(self, cluster: Cluster, broker: int, settings: Mapping[str, Any]) -> None:
        self._cluster = cluster
        self._broker = broker
        self._settings = connection_settings(settings)
        self._line = Line(cluster.link, self._new, _connect, _close, AIOKafkaConnection.connected)

    async def ask(self, request: Any) -> Any:
        return await self._line.ask_once(lambda connection: connection.send(request))

    async def close(self) -> None:
        await self._line.close()

    def _new(self) -> AIOKafkaConnection:
        if (address := self._cluster.brokers.get(self._broker)) is None:
            raise errors.NodeNotReadyError(f"broker {self._broker} is not up")
        return AIOKafkaConnection(*host_and_port(address), **self._settings)


async def _connect(connection: AIOKafkaConnection) -> None:
    try:
        await connection.connect()
    except (errors.KafkaError, OSError) as error:
        where = f"{connection.host}:{connection.port}"
        raise errors.KafkaConnectionError(f"cannot connect to {where}: {error!r}") from error


async def _close(connection: AIOKafkaConnection) -> None:
    was_connected, closed = connection.connected(), connection.close()
    if was_connected:
        await closed

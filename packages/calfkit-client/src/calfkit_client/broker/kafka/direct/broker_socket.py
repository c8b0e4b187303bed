"""One open connection, which aiokafka makes and logs in to, and whose socket is then taken over.

That saves each request two timers, and a turn of a task that reads.
"""

import asyncio
from collections import deque
from collections.abc import Mapping
from io import BytesIO
from struct import Struct
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection
from aiokafka.protocol.admin import ApiVersionRequest

from calfkit_client.broker.alarm import Alarm
from calfkit_client.broker.kafka.line import Link
from calfkit_client.broker.urls import host_and_port

_REQUEST_HEAD = Struct(">ihhih")
"""The size of all that follows it, the API and its version, a serial, and the client id's size."""
_ANSWER_HEAD = Struct(">ii")
_SIZE_BYTES = 4


class _Asked(NamedTuple):
    serial: int
    kind: Any
    answer: "asyncio.Future[Any]"


class BrokerSocket(asyncio.Protocol):
    """It ends at its first failure, when an answer stops coming, or when it has long been idle."""

    _socket: asyncio.Transport

    def __init__(self, link: Link, address: str, settings: Mapping[str, Any]) -> None:
        self.address = address
        self._link = link
        self._connection = AIOKafkaConnection(
            *host_and_port(address), **{**settings, "max_idle_ms": None}
        )
        self._client_id = settings.get("client_id", "aiokafka").encode()
        self._timeout = settings["request_timeout_ms"] / 1000
        self._max_idle = settings["max_idle_ms"] and settings["max_idle_ms"] / 1000
        self._versions: dict[int, tuple[int, int]] = {}
        self._former_protocol: asyncio.BaseProtocol | None = None
        self._serial = 0
        self._asked: deque[_Asked] = deque()
        self._received = bytearray()
        self._silence = Alarm(lambda: self._end(TimeoutError()))

    async def open(self) -> None:
        try:
            _, stream = await self._connection.connect()
            known = (await self._connection.send(ApiVersionRequest())).api_versions
        except (errors.KafkaError, OSError) as error:
            problem = f"cannot connect to {self.address}: {error!r}"
            raise errors.KafkaConnectionError(problem) from error
        if not self.is_open():
            raise self._closed_error()
        self._versions = {api: (first, last) for api, first, last in known}
        self._socket, self._former_protocol = stream.transport, stream.transport.get_protocol()
        self._socket.set_protocol(self)
        self._link.alarms.add(self._silence)
        self._expect_more()

    def is_open(self) -> bool:
        return bool(self._connection.connected())

    async def close(self) -> None:
        was_open = self.is_open()
        closed = self._end(self._closed_error())
        if was_open:
            await closed

    def send(self, request: Any) -> "asyncio.Future[Any]":
        """Only for the versions of a request whose headers have no tagged fields."""
        if not self.is_open():
            raise self._closed_error()
        built, self._serial = request.prepare(self._versions), (self._serial + 1) % 2**31
        body, client = built.encode(), self._client_id
        size = _REQUEST_HEAD.size - _SIZE_BYTES + len(client) + len(body)
        head = _REQUEST_HEAD.pack(size, built.API_KEY, built.API_VERSION, self._serial, len(client))
        self._socket.write(b"".join([head, client, body]))
        answer = asyncio.get_running_loop().create_future()
        self._asked.append(_Asked(self._serial, built.RESPONSE_TYPE, answer))
        self._expect_more()
        return answer

    def data_received(self, data: bytes) -> None:
        """asyncio ends the connection if this raises."""
        self._received += data
        while len(self._received) >= _ANSWER_HEAD.size:
            size, serial = _ANSWER_HEAD.unpack_from(self._received)
            if not self._asked or serial != self._asked[0].serial:
                raise errors.CorrelationIdError(f"{self.address} answered what was not asked")
            if len(self._received) < (end := _SIZE_BYTES + size):
                break
            body, self._received = BytesIO(self._received), self._received[end:]
            body.seek(_ANSWER_HEAD.size)
            _, kind, answer = self._asked[0]
            if not answer.done():
                answer.set_result(kind.decode(body))
            self._asked.popleft()
        self._expect_more()

    def connection_lost(self, exc: Exception | None) -> None:
        error = self._closed_error()
        error.__cause__ = exc
        former, self._former_protocol = self._former_protocol, None
        self._end(error)
        if former:
            former.connection_lost(None)

    def _expect_more(self) -> None:
        if seconds := self._timeout if self._asked else self._max_idle:
            self._silence.set(seconds)
        else:
            self._silence.clear()

    def _end(self, error: Exception) -> Any:
        self._silence.close()
        self._link.alarms.discard(self._silence)
        while self._asked:
            if not (answer := self._asked.popleft().answer).done():
                answer.set_exception(error)
        if self._former_protocol:
            self._socket.abort()  # Closing would first send the rest of a request that has failed.
        return self._connection.close()

    def _closed_error(self) -> errors.KafkaConnectionError:
        return errors.KafkaConnectionError(f"the connection to {self.address} is closed")

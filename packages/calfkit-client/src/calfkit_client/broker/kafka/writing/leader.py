"""Sends one broker a request at a time, with a batch for each partition that has one ready."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from aiokafka import errors

from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.kafka.direct.broker_line import BrokerLine
from calfkit_client.broker.kafka.direct.packed import ProduceRequest
from calfkit_client.broker.transport import TopicPartition


class _Write(NamedTuple):
    encode: Callable[[], bytes]
    offset: "asyncio.Future[int]"


class Leader:
    def __init__(self, cluster: Cluster, broker: int, settings: Mapping[str, Any]) -> None:
        self._line = BrokerLine(cluster, broker, settings)
        self._acks = 1 if settings["acks"] == 1 else -1
        self._timeout_ms = int(settings["request_timeout_ms"])
        self._ready: dict[TopicPartition, _Write] = {}
        self._taken: dict[TopicPartition, _Write] = {}
        self._sending: asyncio.Task[None] | None = None

    def write(
        self, partition: TopicPartition, encode: Callable[[], bytes]
    ) -> "asyncio.Future[int]":
        """Give a batch's first offset. It is encoded as it leaves, and may grow until then."""
        write = self._ready[partition] = _Write(encode, asyncio.get_running_loop().create_future())
        if self._sending is None:
            self._start()
        return write.offset

    async def close(self) -> None:
        if self._sending:
            self._sending.cancel()
        await self._line.close()

    def _start(self) -> None:
        self._sending = asyncio.create_task(self._send_all())
        self._sending.add_done_callback(self._after_sending)

    async def _send_all(self) -> None:
        while self._ready:
            self._taken, self._ready = self._ready, {}
            try:
                await self._send(self._taken)
            except Exception as error:
                # Those that came meanwhile would wait as long again, perhaps for a former leader.
                for offset in self._give_up():
                    offset.set_exception(error)
            self._taken = {}

    def _after_sending(self, task: "asyncio.Task[None]") -> None:
        """`asyncio.run` cancels every task as it ends, and some then still write."""
        self._sending = None
        if task.cancelled():
            for offset in self._give_up():
                offset.cancel()
        elif self._ready:
            self._start()

    def _give_up(self) -> "list[asyncio.Future[int]]":
        writes, self._taken, self._ready = [*self._taken.values(), *self._ready.values()], {}, {}
        return [write.offset for write in writes if not write.offset.done()]

    async def _send(self, writes: dict[TopicPartition, _Write]) -> None:
        topics = defaultdict(list)
        for (topic, number), write in writes.items():
            topics[topic].append((number, write.encode()))
        request = ProduceRequest(self._acks, self._timeout_ms, list(topics.items()))
        response = await self._line.ask(request)
        answers = {(topic, each[0]): each[1:3] for topic, its in response.topics for each in its}
        for partition, write in writes.items():
            code, offset = answers.get(partition, (errors.UnknownError.errno, -1))
            if write.offset.done():
                continue
            if code:
                write.offset.set_exception(errors.for_code(code)(partition.topic))
            else:
                write.offset.set_result(offset)
        if response.throttle_time_ms:
            # The broker reads no more until then. A write would time out, and yet land later.
            await asyncio.sleep(response.throttle_time_ms / 1000)

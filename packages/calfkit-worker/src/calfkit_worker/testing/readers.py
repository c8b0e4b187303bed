"""Readers and table watches of the in-memory broker."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from calfkit_client.broker.place import Place
from calfkit_client.broker.transport import (
    Jump,
    OnJump,
    OnRecords,
    OnRow,
    PlainRecord,
    Reader,
    TopicPartition,
)
from calfkit_worker.testing.broker import Log, MemoryBroker


class _Route(Protocol):
    broker: MemoryBroker

    async def travel(self) -> None: ...


def _advance(
    place: Place, broker: MemoryBroker, partition: TopicPartition
) -> Jump | list[PlainRecord] | None:
    """Move past whatever comes next, and return it."""
    if (topic_id := broker.ids.get(partition.topic)) is None:
        return place.find_gone()
    if (log := broker.logs.get(partition)) is None:
        return None
    if jump := place.find(topic_id):
        return jump
    if place.offset > log.end:
        return place.jump("remade", 0)
    if place.offset < log.start:
        return place.jump("expired", log.start)
    if records := log.read(place.offset):
        place.offset = records[-1].offset + 1
        return records
    return place.jump("empty", log.end) if place.offset < log.end else None


class MemoryReader:
    def __init__(self, transport: _Route, on_records: OnRecords, on_jump: OnJump | None) -> None:
        self._transport = transport
        self._broker = transport.broker
        self._on_records = on_records
        self._on_jump = on_jump
        self._logs: dict[TopicPartition, Log] = {}
        self._places: dict[TopicPartition, Place] = {}
        self._paused: set[TopicPartition] = set()
        self._news = asyncio.Event()
        self._broker.on_topic_change.append(self._on_topic_change)
        self._task = asyncio.create_task(self._run())

    def follow(self, partition: TopicPartition, offset: int, topic_id: str | None = None) -> None:
        self.drop(partition)
        self._places[partition] = Place(offset, topic_id or self._broker.ids.get(partition.topic))
        self._listen(partition)
        self.resume(partition)

    def drop(self, partition: TopicPartition) -> None:
        self._places.pop(partition, None)
        if log := self._logs.pop(partition, None):
            log.on_append.remove(self._news.set)

    def pause(self, partition: TopicPartition) -> None:
        self._paused.add(partition)

    def resume(self, partition: TopicPartition) -> None:
        self._paused.discard(partition)
        self._news.set()

    async def close(self) -> None:
        for partition in list(self._places):
            self.drop(partition)
        if self._on_topic_change in self._broker.on_topic_change:
            self._broker.on_topic_change.remove(self._on_topic_change)
        self._task.cancel()
        await asyncio.wait([self._task])

    def _listen(self, partition: TopicPartition) -> None:
        if log := self._broker.logs.get(partition):
            self._logs[partition] = log
            log.on_append.append(self._news.set)

    def _on_topic_change(self) -> None:
        for partition in self._places:
            if self._logs.get(partition) is not self._broker.logs.get(partition):
                self._listen(partition)
                self._news.set()

    async def _run(self) -> None:
        while True:
            await self._news.wait()
            try:
                await self._transport.travel()
            except ConnectionError:
                await asyncio.sleep(0.1)
                continue
            self._news.clear()
            for partition in list(self._places):
                place = None if partition in self._paused else self._places.get(partition)
                if place and (found := _advance(place, self._broker, partition)):
                    self._news.set()
                    if not isinstance(found, Jump):
                        self._on_records(partition, found)
                    elif self._on_jump:
                        self._on_jump(partition, found)


class MemoryWatch:
    def __init__(
        self,
        transport: _Route,
        partition: TopicPartition,
        on_row: OnRow,
        on_wipe: Callable[[], None] | None,
    ) -> None:
        self._transport = transport
        self._partition = partition
        self._on_row = on_row
        self._on_wipe = on_wipe
        self._place = Place(0, None)
        self._reader: Reader | None = None

    def follow(self) -> None:
        self._reader = MemoryReader(self._transport, self._catch_up, self._catch_up)
        self._reader.follow(self._partition, self._place.offset, self._place.topic_id)

    async def sync(self) -> None:
        await self._transport.travel()
        self._catch_up()

    async def close(self) -> None:
        if self._reader:
            await self._reader.close()

    def _catch_up(self, *_: object) -> None:
        while found := _advance(self._place, self._transport.broker, self._partition):
            if not isinstance(found, Jump):
                for record in found:
                    self._on_row((record.key or b"").decode(), record.value)
            elif found.cause in ("deleted", "remade") and self._on_wipe:
                self._on_wipe()

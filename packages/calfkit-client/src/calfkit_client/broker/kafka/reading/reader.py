"""Reads chosen partitions, outside any consumer group."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import aiokafka
from aiokafka import errors

from calfkit_client.broker.kafka.closing import close_later, close_quickly
from calfkit_client.broker.kafka.cluster import FIRST, LAST, Cluster
from calfkit_client.broker.kafka.errors import translated
from calfkit_client.broker.kafka.line import NO_ANSWER
from calfkit_client.broker.kafka.noise import hushed
from calfkit_client.broker.kafka.profile import BrokerProfile
from calfkit_client.broker.kafka.reading.salvage import find_damage
from calfkit_client.broker.kafka.tansu.fetch_wait import FetchWait
from calfkit_client.broker.kafka.tansu.gaps import Gaps
from calfkit_client.broker.place import Place
from calfkit_client.broker.transport import (
    Jump,
    KTableReaderTuning,
    OnJump,
    OnRecords,
    Record,
    TopicPartition,
)
from calfkit_core.exceptions import CalfkitError
from calfkit_core.logs import get_logger

logger = get_logger("kafka")

_REVIEW_INTERVAL = 0.5
_BARRED_FOR = 5.0


@dataclass
class _Followed(Place):
    is_looked_up: bool = False
    is_paused: bool = False
    barred_until: float = 0
    waiting_since: float = field(default_factory=time.time)
    gaps: Gaps = field(default_factory=Gaps)


class KafkaReader:
    """Keeps its own places, so that it can replace its consumer at any moment.

    The consumer is given only the partitions that can be read now. For any other it would ask for
    metadata without a pause, or raise an error in place of its neighbours' records.
    """

    def __init__(
        self,
        cluster: Cluster,
        profile: BrokerProfile,
        tuning: KTableReaderTuning,
        on_records: OnRecords,
        on_jump: OnJump | None,
    ) -> None:
        options = cluster.link.options.consumer()
        chosen = tuning.fetch_max_wait_ms or options.get("fetch_max_wait_ms")
        self._settings = options | {"auto_offset_reset": "none", "enable_auto_commit": False}
        self._wait = FetchWait(chosen or profile.fetch_wait_ms, profile.idle_fetch_wait_ms)
        self._poll_ms = tuning.poll_timeout_ms or 500
        self._shows_gaps = profile.shows_gaps
        self._cluster = cluster
        self._on_records = on_records
        self._on_jump = on_jump
        self._places: dict[TopicPartition, _Followed] = {}
        self._assigned: dict[TopicPartition, _Followed] = {}
        """What the consumer reads. A place that is no longer in `_places` is out of date."""
        self._consumer: aiokafka.AIOKafkaConsumer | None = None
        self._changed = asyncio.Event()
        cluster.watched[self] = lambda: {partition.topic for partition in self._places}
        with hushed():
            self._tasks = [asyncio.create_task(work) for work in (self._run(), self._keep_up())]

    def follow(self, partition: TopicPartition, offset: int, topic_id: str | None = None) -> None:
        self._places[partition] = _Followed(offset, topic_id)
        self._changed.set()

    def drop(self, partition: TopicPartition) -> None:
        self._cluster.troubles.clear((self, partition))
        if self._places.pop(partition, None):
            self._changed.set()

    def pause(self, partition: TopicPartition) -> None:
        if place := self._places.get(partition):
            place.is_paused = True
            if self._consumer and partition in self._assigned:
                self._consumer.pause(aiokafka.TopicPartition(*partition))

    def resume(self, partition: TopicPartition) -> None:
        if (place := self._places.get(partition)) and place.is_paused:
            place.is_paused, place.waiting_since = False, time.time()
            if self._consumer and partition in self._assigned:
                self._consumer.resume(aiokafka.TopicPartition(*partition))

    async def close(self) -> None:
        self._cluster.watched.pop(self, None)
        for partition in list(self._places):
            self.drop(partition)
        for task in self._tasks:
            task.cancel()
        if tasks := self._tasks:
            self._tasks = []  # Their tracebacks lead back here, and hold the last fetch.
            await asyncio.wait(tasks)

    def review(self) -> None:
        """Go by what the cluster last said of the topics."""
        for partition, place in list(self._places.items()):
            if place.is_looked_up and not place.is_paused and self._is_current(partition, place):
                self._compare(partition, place)
        readable = {p: place for p, place in self._places.items() if self._can_read(p, place)}
        is_same = readable.keys() == self._assigned.keys()
        if not is_same or any(place is not readable[p] for p, place in self._assigned.items()):
            self._assign(readable)

    async def _keep_up(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REVIEW_INTERVAL):
                    await self._changed.wait()
                if self._assigned:
                    # Changes come in bursts, and each assignment waits behind the fetch in flight.
                    await asyncio.sleep(0.02)
            self._changed.clear()
            if new := {p: place for p, place in self._places.items() if not place.is_looked_up}:
                with suppress(CalfkitError), translated(self._cluster.link.options):
                    await self._cluster.describe({p.topic for p in new}, expected=True)
                    for place in new.values():
                        place.is_looked_up = True
            try:
                self.review()
            except Exception:
                logger.exception("A reader could not pass on that a topic has changed.")

    def _compare(self, partition: TopicPartition, place: _Followed) -> None:
        layout = self._cluster.layouts.get(partition.topic)
        if partition.topic in self._cluster.forbidden:
            self._bar(partition, place)
        elif layout is None:
            self._tell(partition, place.find_gone())
        elif partition.partition < layout.info.partitions:
            self._tell(partition, place.find(layout.info.id))
            if partition.partition not in layout.leaders:
                text = f"No broker leads {_named(partition)}. Check that they are up."
                self._cluster.troubles.note((self, partition), text)

    def _can_read(self, partition: TopicPartition, place: _Followed) -> bool:
        layout = self._cluster.layouts.get(partition.topic)
        if not (layout and place.is_looked_up) or place.barred_until > time.monotonic():
            return False
        return place.is_in(layout.info.id) and partition.partition in layout.leaders

    def _is_current(self, partition: TopicPartition, place: _Followed) -> bool:
        return self._places.get(partition) is place

    def _assign(self, places: dict[TopicPartition, _Followed]) -> None:
        for partition in places.keys() - self._assigned.keys():
            places[partition].waiting_since = time.time()
        self._assigned = places
        if self._consumer:
            self._consumer.assign([aiokafka.TopicPartition(*p) for p in places])
            for partition, place in places.items():
                self._seek(partition)
                if place.is_paused:
                    self._consumer.pause(aiokafka.TopicPartition(*partition))

    def _seek(self, partition: TopicPartition) -> None:
        if self._consumer and (place := self._assigned.get(partition)):
            self._consumer.seek(aiokafka.TopicPartition(*partition), place.offset)

    async def _run(self) -> None:
        link, warned = self._cluster.link, False
        while True:
            wait, hangups = self._wait.ms, link.hangups
            settings = link.aimed(self._settings | {"fetch_max_wait_ms": wait})
            consumer = aiokafka.AIOKafkaConsumer(**settings)
            try:
                async with link.deadline():
                    await consumer.start()
                self._consumer, places, self._assigned = consumer, self._assigned, {}
                self._assign(places)
                self._wait.note_behind([], wait)
                checked_at = 0.0
                while (wait, hangups) == (self._wait.ms, link.hangups):
                    await self._poll(consumer, wait)
                    if time.monotonic() - checked_at > _REVIEW_INTERVAL / 2:
                        checked_at = time.monotonic()
                        await self._pass_markers(consumer)
                        warned &= not self._is_answered(consumer, wait)
            except asyncio.CancelledError:
                self._consumer = None
                await close_quickly(consumer.stop())
                raise
            except Exception as error:
                topics = sorted({partition.topic for partition in self._places})
                log = logger.debug if warned or not topics else logger.warning
                log("Cannot read %s, and will keep trying: %r", topics, error)
                warned, pause = True, 0.5 if isinstance(error, NO_ANSWER) else 1
            else:
                pause = 0
            self._consumer = None
            close_later(consumer.stop())
            await asyncio.sleep(pause)

    async def _poll(self, consumer: aiokafka.AIOKafkaConsumer, wait: int) -> None:
        timeout = min(self._poll_ms, 4 * wait) if self._wait.varies else self._poll_ms
        try:
            batches = await consumer.getmany(timeout_ms=timeout)
        except errors.OffsetOutOfRangeError as error:
            return await self._find_place(TopicPartition(*next(iter(error.args[0]))))
        except errors.TopicAuthorizationFailedError as error:
            for partition, place in self._assigned.items():
                if partition.topic == error.args[0]:
                    self._bar(partition, place)
            return self.review()
        except Exception:
            if await self._pass_damage():
                return None
            raise
        for fetched, records in batches.items():
            partition = TopicPartition(*fetched)
            place = self._assigned[partition]
            self._wait.note_records(partition)
            safe = records
            if self._shows_gaps:
                safe = place.gaps.safe_prefix(
                    place.offset, records, consumer.highwater(fetched) or 0
                )
            self._deliver(partition, place, safe)
            if len(safe) < len(records):
                self._seek(partition)
        if self._wait.varies:
            ends = {p: consumer.highwater(aiokafka.TopicPartition(*p)) for p in self._active()}
            behind = [p for p, end in ends.items() if (end or 0) > self._assigned[p].offset]
            self._wait.note_behind(behind, wait)
        return None

    def _active(self) -> dict[TopicPartition, _Followed]:
        places = self._assigned.items()
        return {
            p: place for p, place in places if self._is_current(p, place) and not place.is_paused
        }

    def _deliver(
        self, partition: TopicPartition, place: _Followed, records: Sequence[Record]
    ) -> None:
        if records and self._is_current(partition, place):
            place.offset = records[-1].offset + 1
            self._on_records(partition, records)

    def _tell(self, partition: TopicPartition, jump: Jump | None) -> None:
        if jump:
            if jump.cause == "remade":
                self._places[partition].gaps = Gaps()
            if jump.cause != "empty":
                self._seek(partition)
            if self._on_jump:
                self._on_jump(partition, jump)

    async def _pass_markers(self, consumer: aiokafka.AIOKafkaConsumer) -> None:
        for partition, place in self._active().items():
            position = await consumer.position(aiokafka.TopicPartition(*partition))
            if position > place.offset and self._is_current(partition, place):
                self._tell(partition, place.jump("empty", position))

    def _is_answered(self, consumer: aiokafka.AIOKafkaConsumer, wait: int) -> bool:
        """Raise if a partition has had no answer for long. aiokafka may have stopped asking."""
        troubles, is_answered, silent = self._cluster.troubles, False, []
        for partition, place in self._active().items():
            answered = (
                consumer.last_poll_timestamp(aiokafka.TopicPartition(*partition)) or 0
            ) / 1000
            if answered > place.waiting_since:
                place.waiting_since, is_answered = answered, True
                troubles.clear((self, partition))
            if time.time() - place.waiting_since > self._cluster.link.timeout + wait / 1000:
                silent.append(text := f"The leader of {_named(partition)} does not answer.")
                troubles.note((self, partition), text, is_silence=True)
        if silent:
            raise TimeoutError(silent[0])
        return is_answered

    def _bar(self, partition: TopicPartition, place: _Followed) -> None:
        place.barred_until = time.monotonic() + _BARRED_FOR
        text = f"This user may not read {_named(partition)}. Grant Read in the broker's ACLs."
        if self._cluster.troubles.note((self, partition), text):
            logger.warning("%s", text)

    async def _find_place(self, partition: TopicPartition) -> None:
        """Go on from an offset that the log does not have. aiokafka would do so without a word."""
        if (place := self._active().get(partition)) is None:
            return
        missing = place.offset
        first = await self._cluster.offset(partition, FIRST, committed=False)
        end = await self._cluster.offset(partition, LAST, committed=False)
        await self._cluster.describe([partition.topic])
        topic_id = place.topic_id
        self.review()
        is_unmoved = (place.offset, place.topic_id) == (missing, topic_id)
        if self._active().get(partition) is place and is_unmoved and not first <= missing <= end:
            if missing:
                logger.warning(
                    "Partition %d of %r no longer has offset %d, so reading goes on from %d. "
                    "Records may have been removed unread: check the topic's retention.",
                    *(partition.partition, partition.topic, missing, first),
                )
            jump = place.jump("expired", first) if missing < first else place.jump("remade", 0)
            self._tell(partition, jump)

    async def _pass_damage(self) -> bool:
        """Deliver up to each batch that cannot be decoded, and go on after it."""
        is_found = False
        for partition, place in self._active().items():
            offset, damage = place.offset, None
            with suppress(errors.KafkaError, CalfkitError):  # The consumer will meet it again.
                damage = await find_damage(self._cluster, partition, offset)
            if damage and self._is_current(partition, place) and place.offset == offset:
                is_found = True
                self._deliver(partition, place, damage.before)
                logger.error(
                    "Passing over offsets %d to %d in %s, which cannot be decoded: %s",
                    *(place.offset, damage.end - 1, _named(partition), type(damage.error).__name__),
                )
                if self._is_current(partition, place):
                    self._tell(partition, place.jump("unreadable", damage.end))
        for partition in self._assigned:
            self._seek(partition)  # The records that came with the error are lost.
        return is_found


def _named(partition: TopicPartition) -> str:
    return f"partition {partition.partition} of {partition.topic!r}"

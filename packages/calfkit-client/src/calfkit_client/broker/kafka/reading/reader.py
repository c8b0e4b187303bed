"""Reads chosen partitions, outside any consumer group."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field

from aiokafka import codec, errors

from calfkit_client.broker.kafka.cluster import FIRST, LAST, Cluster
from calfkit_client.broker.kafka.errors import translated
from calfkit_client.broker.kafka.line import NO_ANSWER, RETRY_PAUSE
from calfkit_client.broker.kafka.noise import hushed
from calfkit_client.broker.kafka.profile import BrokerProfile
from calfkit_client.broker.kafka.reading.fetcher import Fetched, Fetcher
from calfkit_client.broker.kafka.tansu.fetch_wait import FetchWait
from calfkit_client.broker.kafka.tansu.gaps import Gaps
from calfkit_client.broker.place import Place
from calfkit_client.broker.transport import (
    Jump,
    KTableReaderTuning,
    OnJump,
    OnRecords,
    TopicPartition,
    missing_codec,
)
from calfkit_core.exceptions import CalfkitError
from calfkit_core.logs import get_logger

logger = get_logger("kafka")

_REVIEW_INTERVAL = 0.5
_BARRED_FOR = 5.0
_AFTER_A_REFUSAL = 0.05
_HEAD_START = 5
"""Turns of the loop in which records lead to a write. The next fetch is made while that waits."""
_REPLICA_KEPT_FOR = 180.0
"""After this the leader is asked again, since only it knows if a replica has fallen behind."""


@dataclass
class _Followed(Place):
    broker: int | None = None
    """Whom to fetch it from, if it can be read now."""
    replica: int | None = None
    replica_until: float = 0
    is_looked_up: bool = False
    is_paused: bool = False
    barred_until: float = 0
    damaged_at: int | None = None
    waiting_since: float = field(default_factory=time.monotonic)
    gaps: Gaps = field(default_factory=Gaps)


class KafkaReader:
    """Has one fetch at a time with each broker. A change shows in the fetch after that one."""

    def __init__(
        self,
        cluster: Cluster,
        profile: BrokerProfile,
        tuning: KTableReaderTuning,
        on_records: OnRecords,
        on_jump: OnJump | None,
    ) -> None:
        chosen = tuning.fetch_max_wait_ms or cluster.link.options.consumer().get(
            "fetch_max_wait_ms"
        )
        self._wait = FetchWait(chosen or profile.fetch_wait_ms, profile.idle_fetch_wait_ms)
        self._shows_gaps = profile.shows_gaps
        self._cluster = cluster
        self._on_records = on_records
        self._on_jump = on_jump
        self._places: dict[TopicPartition, _Followed] = {}
        self._refused: set[str] = set()
        """Topics that a broker would not serve, so that they may have moved or gone."""
        self._fetchers: dict[int, Fetcher] = {}
        self._rackless_until = 0.0
        """A leader would go on naming a replica that only this process cannot reach."""
        self._needs_review = asyncio.Event()
        self._may_fetch = asyncio.Event()
        cluster.watched[self] = lambda: {partition.topic for partition in self._places}
        with hushed():
            self._tasks = [asyncio.create_task(self._keep_up())]

    def follow(self, partition: TopicPartition, offset: int, topic_id: str | None = None) -> None:
        self._places[partition] = _Followed(offset, topic_id)
        self._needs_review.set()

    def drop(self, partition: TopicPartition) -> None:
        self._cluster.troubles.clear((self, partition))
        self._places.pop(partition, None)

    def pause(self, partition: TopicPartition) -> None:
        if place := self._places.get(partition):
            place.is_paused = True

    def resume(self, partition: TopicPartition) -> None:
        if (place := self._places.get(partition)) and place.is_paused:
            place.is_paused = False
            self._may_fetch.set()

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
            self._notice_silence(partition, place)
            place.broker = self._broker_of(partition, place)
        self._may_fetch.set()

    async def _keep_up(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_REVIEW_INTERVAL):
                    await self._needs_review.wait()
            self._needs_review.clear()
            new = {p: place for p, place in self._places.items() if not place.is_looked_up}
            topics, self._refused = self._refused | {p.topic for p in new}, set()
            if topics:
                with suppress(CalfkitError), translated(self._cluster.link.options):
                    await self._cluster.describe(topics, expected=True)
                    for place in new.values():
                        place.is_looked_up = True
            try:
                self.review()
            except Exception:
                logger.exception("A reader could not pass on that a topic has changed.")
            for broker in {place.broker for place in self._places.values()}:
                if broker is not None and broker not in self._fetchers:
                    self._fetchers[broker] = Fetcher(self._cluster, broker)
                    self._tasks.append(asyncio.create_task(self._read_from(broker)))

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

    def _notice_silence(self, partition: TopicPartition, place: _Followed) -> None:
        now = time.monotonic()
        if place.broker is None or place.is_paused:
            place.waiting_since = now
        elif now - place.waiting_since > self._cluster.link.timeout + self._wait.ms / 1000:
            place.waiting_since, text = now, f"The leader of {_named(partition)} does not answer."
            self._cluster.troubles.note((self, partition), text, is_silence=True)

    def _broker_of(self, partition: TopicPartition, place: _Followed) -> int | None:
        layout, now = self._cluster.layouts.get(partition.topic), time.monotonic()
        if not (layout and place.is_looked_up and place.is_in(layout.info.id)):
            return None
        if place.barred_until > now:
            return None
        if place.replica in self._cluster.brokers and place.replica_until > now:
            return place.replica
        return layout.leaders.get(partition.partition)

    def _is_current(self, partition: TopicPartition, place: _Followed) -> bool:
        return self._places.get(partition) is place

    async def _read_from(self, broker: int) -> None:
        has_warned = False
        try:
            while True:
                places = await self._wanted_from(broker)
                try:
                    await self._fetch(broker, places)
                    has_warned = False
                except Exception as error:
                    topics = sorted({partition.topic for partition in places})
                    log = logger.debug if has_warned else logger.warning
                    log("Cannot read %s, and will keep trying: %r", topics, error)
                    has_warned = True
                    if any(place.replica == broker for place in places.values()):
                        self._rackless_until = time.monotonic() + _REPLICA_KEPT_FOR
                    for partition, place in places.items():
                        self._look_again(partition, place)
                    await asyncio.sleep(RETRY_PAUSE if isinstance(error, NO_ANSWER) else 1)
        finally:
            await self._fetchers[broker].close()

    async def _wanted_from(self, broker: int) -> dict[TopicPartition, _Followed]:
        while True:
            places = self._places.items()
            if wanted := {p: at for p, at in places if at.broker == broker and not at.is_paused}:
                return wanted
            self._may_fetch.clear()
            await self._may_fetch.wait()

    async def _fetch(self, broker: int, places: dict[TopicPartition, _Followed]) -> None:
        offsets = {partition: place.offset for partition, place in places.items()}
        logs = {partition: place.topic_id for partition, place in places.items()}
        wait, behind, is_refused = self._wait.ms, [], False
        by_rack = time.monotonic() > self._rackless_until
        answers = await self._fetchers[broker].fetch(offsets, wait, by_rack=by_rack)
        for partition, fetched in answers.items():
            place = places[partition]
            is_unmoved = place.offset == offsets[partition] and place.topic_id == logs[partition]
            is_wanted = place.broker == broker and not place.is_paused
            if not (is_unmoved and is_wanted and self._is_current(partition, place)):
                continue
            if fetched.error:
                is_refused = True
                await self._on_refusal(partition, place, fetched.error)
                continue
            self._take(partition, place, fetched)
            if fetched.end > place.offset and not fetched.records:
                behind.append(partition)
        self._wait.note_behind(behind, wait)
        if is_refused:
            await asyncio.sleep(_AFTER_A_REFUSAL)
        elif any(fetched.records for fetched in answers.values()):
            for _ in range(_HEAD_START):
                await asyncio.sleep(0)

    def _take(self, partition: TopicPartition, place: _Followed, fetched: Fetched) -> None:
        place.waiting_since = now = time.monotonic()
        self._cluster.troubles.clear((self, partition))
        if fetched.replica is not None:
            place.replica, place.replica_until = fetched.replica, now + _REPLICA_KEPT_FOR
            place.broker = None
            self._needs_review.set()
        safe = fetched.records
        if safe:
            self._wait.note_records(partition)
            if self._shows_gaps:
                safe = place.gaps.safe_prefix(place.offset, safe, fetched.end)
        if safe:
            place.offset = safe[-1].offset + 1
            self._on_records(partition, safe)
        is_whole = len(safe) == len(fetched.records)
        if is_whole and fetched.next_offset > place.offset and self._is_current(partition, place):
            self._pass_over(partition, place, fetched)

    def _pass_over(self, partition: TopicPartition, place: _Followed, fetched: Fetched) -> None:
        if fetched.damage is None:
            self._tell(partition, place.jump("empty", fetched.next_offset))
        elif isinstance(fetched.damage, errors.UnsupportedCodecError) and not codec.has_zstd():
            self._halt_for_codecs(partition, place)
        elif place.damaged_at != place.offset:
            place.damaged_at = place.offset  # It may have been harmed only on its way here.
        else:
            logger.error(
                "Passing over offsets %d to %d in %s, which cannot be decoded: %s",
                *(place.offset, fetched.next_offset - 1, _named(partition)),
                type(fetched.damage).__name__,
            )
            self._tell(partition, place.jump("unreadable", fetched.next_offset))

    def _halt_for_codecs(self, partition: TopicPartition, place: _Followed) -> None:
        """The batch is sound, so to pass over it would lose its records."""
        place.broker, place.barred_until = None, time.monotonic() + _BARRED_FOR
        if place.damaged_at != place.offset:
            place.damaged_at = place.offset
            logger.error("%s", missing_codec(partition.topic))
            self._tell(partition, place.jump("halted", place.offset))

    def _tell(self, partition: TopicPartition, jump: Jump | None) -> None:
        if jump:
            if jump.cause == "remade":
                self._places[partition].gaps = Gaps()
            if self._on_jump:
                self._on_jump(partition, jump)

    async def _on_refusal(self, partition: TopicPartition, place: _Followed, error: type) -> None:
        if error is errors.TopicAuthorizationFailedError:
            self._bar(partition, place)
        elif error is errors.OffsetOutOfRangeError and place.broker != place.replica:
            await self._find_place(partition, place)
        else:
            logger.debug("A broker refused to serve %s: %s", _named(partition), error.__name__)
            self._look_again(partition, place)

    def _look_again(self, partition: TopicPartition, place: _Followed) -> None:
        place.replica = None
        self._refused.add(partition.topic)
        self._needs_review.set()

    def _bar(self, partition: TopicPartition, place: _Followed) -> None:
        place.broker, place.barred_until = None, time.monotonic() + _BARRED_FOR
        text = f"This user may not read {_named(partition)}. Grant Read in the broker's ACLs."
        if self._cluster.troubles.note((self, partition), text):
            logger.warning("%s", text)

    async def _find_place(self, partition: TopicPartition, place: _Followed) -> None:
        """Go on from an offset that the log does not have."""
        missing = place.offset
        first = await self._cluster.offset(partition, FIRST, committed=False)
        end = await self._cluster.offset(partition, LAST, committed=False)
        await self._cluster.describe([partition.topic])
        topic_id = place.topic_id
        self.review()
        is_unmoved = (place.offset, place.topic_id) == (missing, topic_id)
        is_wanted = self._is_current(partition, place) and not place.is_paused
        if is_wanted and is_unmoved and not first <= missing <= end:
            if missing:
                logger.warning(
                    "Partition %d of %r no longer has offset %d, so reading goes on from %d. "
                    "Records may have been removed unread: check the topic's retention.",
                    *(partition.partition, partition.topic, missing, first),
                )
            jump = place.jump("expired", first) if missing < first else place.jump("remade", 0)
            self._tell(partition, jump)


def _named(partition: TopicPartition) -> str:
    return f"partition {partition.partition} of {partition.topic!r}"

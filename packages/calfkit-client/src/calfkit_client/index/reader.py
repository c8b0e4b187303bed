"""Reads the index from its end, as far back as a question needs, and from then on what is new."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from math import inf, nextafter
from sys import maxsize
from typing import Any

from calfkit_client.broker.ranges import RangeReader
from calfkit_client.broker.transport import KTableReaderTuning, Record, TopicPartition, Transport
from calfkit_client.index.cache import BATCH, RowCache
from calfkit_client.index.glance import Figures, SeenCall
from calfkit_client.index.history import RunHistory
from calfkit_client.index.search import Query, RunFilter, place_in
from calfkit_core.exceptions import (
    ClientClosedError,
    ForbiddenTopicError,
    MeshUnavailableError,
    MissingTopicsError,
)
from calfkit_core.formats.topics import RUN_INDEX, RUN_STEPS, RUNS
from calfkit_core.limits import CLOCK_SKEW

# A reader moves to another offset only once its fetch in flight is answered.
QUICK_TO_MOVE = KTableReaderTuning(fetch_max_wait_ms=10)

_AGES = [60.0 * 8**power for power in range(6)]
_STRIDE = 5 * BATCH
_FOLDS_AT_ONCE = 200


@dataclass
class _Window:
    """The offsets of a topic that are in the cache. They hold every row from `since` on."""

    topic_id: str | None
    read: range
    first_stored: int
    since: float = inf
    cut_off: list[range] = field(default_factory=list)
    """What reads that did not end have put in the cache too, which must not be counted twice."""


class RunIndex:
    """A run's end is in a topic apart from its steps, so that a list of ends is little to read."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._readers = {each: RangeReader(transport, tuning=QUICK_TO_MOVE) for each in RUN_INDEX}
        self._windows: dict[str, _Window] = {}
        self._lock = asyncio.Lock()
        self._closed = False

    @cached_property
    def _cache(self) -> RowCache:
        return RowCache()

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(reader.close() for reader in self._readers.values()))
        if "_cache" in vars(self) and not self._lock.locked():
            self._cache.close()

    async def find(
        self, wanted: RunFilter, limit: int, cursor: str | None = None
    ) -> list[RunHistory]:
        """Return the latest runs that match, newest first. `cursor_after` gives a cursor."""
        after = None if cursor is None else place_in(cursor)
        until = min(wanted.until, nextafter(after[0], inf)) if after else wanted.until
        found: list[RunHistory] = []
        async with self._caught_up(_topics_for(wanted)):
            for horizon in self._horizons(wanted.since, until):
                query = Query(replace(wanted, since=horizon, until=until), after)
                missing = limit - len(found)
                await self._reach(horizon, RUNS)
                if wanted.needs_steps:
                    await self._prepare(query, missing)
                    last = self._cache.start_of_last(query, missing)
                    await self._reach(last or horizon, RUN_STEPS)
                await self._prepare(query, missing)
                for run in islice(self._cache.find(query), missing):
                    found.append(run)
                    if len(found) % _FOLDS_AT_ONCE == 0:
                        await asyncio.sleep(0)
                if len(found) >= limit:
                    break
                until = horizon
        return found

    async def count(self, wanted: RunFilter, add: Callable[[list[Figures]], None]) -> None:
        """Give `add` the figures of every run that matches."""
        async with self._having(wanted):
            with closing(self._cache.figures(Query(wanted))) as batches:
                for batch in batches:
                    add(batch)
                    await asyncio.sleep(0)

    async def calls(self, since: float) -> dict[SeenCall, int]:
        """Count who has called whom. A step that was sent again after a crash counts again."""
        async with self._having(RunFilter(since=since)):
            return self._cache.calls(since)

    async def histories(self, correlation_id: str) -> list[RunHistory]:
        """Return every start under this id, with all its steps, oldest first."""
        async with self._caught_up([RUNS, RUN_STEPS]):
            for horizon in self._horizons(0):
                await self._reach(horizon, RUNS)
                found = self._cache.histories(correlation_id)
                began = found[0].start.at if found else horizon
                await self._reach(began, RUNS, RUN_STEPS)
                found = self._cache.histories(correlation_id)
                if found and not _is_chained(found[0]):
                    await self._reach(found[0].start.at, RUNS, RUN_STEPS)
                    break
            return self._cache.histories(correlation_id)

    async def erased(self, written: Sequence[tuple[str, float]]) -> list[bool]:
        """Say of each run whether its conversation was erased after the time that is given."""
        async with self._caught_up([RUNS]):
            await self._reach(min(at for _, at in written), RUNS)
            return [at <= self._cache.erased_at(run) + CLOCK_SKEW for run, at in written]

    async def _prepare(self, query: Query, limit: int | None = None) -> None:
        for _ in self._cache.prepare(query, limit):
            await asyncio.sleep(0)

    def _horizons(self, since: float, until: float = inf) -> Iterator[float]:
        now = self._transport.now()
        yield from (now - age for age in _AGES if since < now - age < until)
        yield since

    @asynccontextmanager
    async def _having(self, wanted: RunFilter) -> AsyncIterator[None]:
        """Read back in strides, so that quicker questions are answered in between."""
        while True:
            async with self._caught_up(topics := _topics_for(wanted)):
                is_there = await self._reach(wanted.since, *topics, at_most=_STRIDE)
                await self._prepare(Query(wanted))
                if is_there:
                    yield
                    return

    @asynccontextmanager
    async def _caught_up(self, topics: list[str]) -> AsyncIterator[None]:
        async with self._lock:
            self._check_open()
            await self._transport.start()
            try:
                await self._catch_up(topics)
                yield
            except TimeoutError:
                self._check_open()
                raise MeshUnavailableError(
                    "The run index could not be read in time. Check the broker, and that this "
                    f"user may read {RUNS!r} and {RUN_STEPS!r}."
                ) from None

    def _check_open(self) -> None:
        if self._closed:
            raise ClientClosedError()

    async def _catch_up(self, topics: list[str]) -> None:
        found, *offsets = await _together(
            self._transport.describe(topics), *map(self._offsets, topics)
        )
        ids = {topic: info.id for topic, info in found.items()}
        spans = dict(zip(topics, offsets, strict=True))
        if any(self._is_stale(topic, ids.get(topic), spans[topic]) for topic in topics):
            self._windows.clear()
            self._cache.clear()
        await _together(
            *(self._extend(topic, ids[topic], spans[topic]) for topic in ids if spans[topic])
        )

    async def _extend(self, topic: str, topic_id: str | None, stored: range) -> None:
        fresh = _Window(topic_id, range(stored.stop, stored.stop), stored.start)
        window = self._windows.setdefault(topic, fresh)
        await self._load(topic, range(window.read.stop, stored.stop))
        window.read, window.first_stored = range(window.read.start, stored.stop), stored.start

    async def _offsets(self, topic: str) -> range:
        try:
            return await self._transport.offsets(TopicPartition(topic, 0))
        except ForbiddenTopicError as error:
            raise ForbiddenTopicError(error.topics, "To list runs, grant Read on it.") from None
        except MissingTopicsError:
            return range(0)  # No worker has made it yet.

    def _is_stale(self, topic: str, topic_id: str | None, stored: range) -> bool:
        """Whether the cache has rows that the broker no longer does."""
        if (window := self._windows.get(topic)) is None:
            return False
        is_cut = window.read.start < stored.start or window.read.stop > stored.stop
        return is_cut or topic_id != window.topic_id

    async def _reach(self, time: float, *topics: str, at_most: int = maxsize) -> bool:
        """Have every row of the runs that began at this time or later. Say if it got that far."""
        since, is_there = max(time - CLOCK_SKEW, 0), True
        for topic in topics:
            window = self._windows.get(topic)
            if window and since < window.since and window.read.start > window.first_stored:
                found = await self._transport.offset_at(TopicPartition(topic, 0), since)
                goal = window.read.start if found is None else min(found, window.read.start)
                first = max(goal, window.read.start - at_most)
                await self._load(topic, range(first, window.read.start))
                window.read = range(first, window.read.stop)
                window.since = since if first == goal else window.since
                is_there &= first == goal
        return is_there

    async def _load(self, topic: str, offsets: range) -> None:
        self._check_open()
        if not offsets:
            return
        window, reached = self._windows[topic], offsets.start

        def add(record: Record) -> None:
            nonlocal reached
            reached = record.offset + 1
            if not (window.cut_off and any(record.offset in had for had in window.cut_off)):
                self._cache.add(record)

        try:
            await self._readers[topic].read(TopicPartition(topic, 0), offsets, add)
        except BaseException:
            window.cut_off.append(range(offsets.start, reached))
            raise
        window.cut_off = [had for had in window.cut_off if had and not _holds(offsets, had)]
        self._cache.flush()


def _holds(whole: range, part: range) -> bool:
    return whole.start <= part.start and part.stop <= whole.stop


def _topics_for(wanted: RunFilter) -> list[str]:
    return [RUNS, RUN_STEPS] if wanted.needs_steps else [RUNS]


async def _together(*work: Awaitable[Any]) -> list[Any]:
    """If one raises, none is left running."""
    results = await asyncio.gather(*work, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


def _is_chained(run: RunHistory) -> bool:
    """Whether another agent's result began it, so that an earlier start has the same id."""
    return bool(run.frames[0].last.handoffs) and run.frames[0].last.node == run.start.agent

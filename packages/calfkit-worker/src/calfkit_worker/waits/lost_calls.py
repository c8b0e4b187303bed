"""Sends a call again if the broker may have removed it before it was served.

A caller may not read its callees' topics, so it goes by their offsets. A callee that had the call
after all drops the repeat.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from calfkit_client.broker.transport import (
    TopicInfo,
    TopicPartition,
    Transport,
    describe_one,
    partition_of,
)
from calfkit_core.exceptions import CalfkitError
from calfkit_worker.engine.states import Wait
from calfkit_worker.waits.waker import Waker

CHECK_INTERVAL = 10.0
_MOST_SIGHTINGS = 200


@dataclass
class _Log:
    """What has been seen of one partition of a callee's topic."""

    topic_id: str | None
    floors: list[tuple[float, int]] = field(default_factory=list)
    """Whatever was sent from each time on has at least that offset."""

    def see(self, topic_id: str | None, span: range, now: float) -> float:
        """Return a time such that what was sent before it may be gone."""
        floors = self.floors or [(-inf, span.start)]
        is_remade = topic_id != self.topic_id or span.stop < floors[-1][1]
        kept = [floor for floor in floors if floor[1] >= span.start and not is_remade]
        if not kept or kept[-1][1] < span.stop:
            kept.append((now, span.stop))
        self.topic_id = topic_id
        self.floors = kept[::2] if len(kept) > _MOST_SIGHTINGS else kept
        return kept[0][0] if span else now


@dataclass
class _Spread:
    """The partitions of a topic to which the calls that were made before `until` went."""

    size: int
    until: float = -inf
    numbers: set[int] = field(default_factory=set)


class LostCalls:
    """A check costs the same however many frames wait, unless their calls may be gone."""

    def __init__(self, waker: Waker, transport: Transport) -> None:
        self._waker = waker
        self._journal = waker.journal
        self._frames = waker.journal.frames
        self._transport = transport
        self._noted: set[str] = set()
        self._logs: dict[TopicPartition, _Log] = {}
        self._spreads: dict[str, _Spread] = {}
        self._resends = 0

    def note(self, run: str, topics: Iterable[str]) -> None:
        """Take a first look at topics that are about to be called, to tell when they change."""
        for topic in sorted(set(topics) - self._noted):
            self._noted.add(topic)
            self._waker.tasks.start(self._look_first(topic, run))

    async def check(self) -> None:
        # A call that has only just been decided may still be on its way.
        settled = self._waker.now() - CHECK_INTERVAL / 2
        for topic in self._frames.awaited(Wait.CALLEE, settled):
            for number, before in await self._look(topic, settled):
                await self._resend(topic, min(before, settled), number)
                if number is not None and before >= settled:  # Each now waits anew.
                    self._spreads[topic].numbers.discard(number)

    def resend_all_soon(self) -> None:
        """Replies were lost. A callee that has answered says so, and its caller stops waiting."""
        self._journal.has_lost_replies = True
        self._resends += 1
        self._waker.tasks.start(self._resend_all())

    async def _resend_all(self) -> None:
        await self._journal.backlog.emptied.wait()
        for topic in self._frames.awaited(Wait.CALLEE):
            await self._resend(topic, inf)
        self._resends -= 1
        if not self._resends:
            self._journal.has_lost_replies = False
            self._journal.flush_later()

    async def _look_first(self, topic: str, run: str) -> None:
        with suppress(CalfkitError):
            if info := await describe_one(self._transport, topic):
                await self._look_at(topic, partition_of(run.encode(), info.partitions), info)

    async def _look(self, topic: str, settled: float) -> list[tuple[int | None, float]]:
        """Give partitions, or `None` for all, and the time before which calls may be gone."""
        with suppress(CalfkitError):  # The next check tries again.
            if info := await describe_one(self._transport, topic):
                numbers = sorted(self._spread(topic, info.partitions, settled).numbers)
                return [(number, await self._look_at(topic, number, info)) for number in numbers]
            return [(None, inf)]
        return []

    def _spread(self, topic: str, size: int, until: float) -> _Spread:
        if (spread := self._spreads.get(topic)) is None or spread.size != size:
            spread = self._spreads[topic] = _Spread(size)
        for run, _ in self._frames.waiting_for(Wait.CALLEE, topic, until, spread.until):
            if len(spread.numbers) < size:
                spread.numbers.add(partition_of(run.encode(), size))
        spread.until = until
        return spread

    async def _look_at(self, topic: str, number: int, info: TopicInfo) -> float:
        partition = TopicPartition(topic, number)
        span = await self._transport.offsets(partition)
        log = self._logs.setdefault(partition, _Log(info.id))
        return log.see(info.id, span, self._waker.now())

    async def _resend(self, topic: str, before: float, number: int | None = None) -> None:
        for run, frame_id in self._frames.waiting_for(Wait.CALLEE, topic, before):
            if number is None or number == partition_of(run.encode(), self._spreads[topic].size):
                self._frames.wait_anew(frame_id)
                await self._waker.signal(run, frame_id, resend=True)

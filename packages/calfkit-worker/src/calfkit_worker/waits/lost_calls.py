"""Sends a call again if the broker may have removed it before it was served.

A caller may not read its callees' topics, so it goes by their offsets. A callee that had the call
after all drops the repeat.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

from calfkit_client.broker.transport import TopicInfo, TopicPartition, Transport, partition_of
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


class LostCalls:
    def __init__(self, waker: Waker, transport: Transport) -> None:
        self._waker = waker
        self._frames = waker.journal.frames
        self._transport = transport
        self._noted: set[str] = set()
        self._logs: dict[TopicPartition, _Log] = {}

    def note(self, run: str, topics: Iterable[str]) -> None:
        """Take a first look at topics that are about to be called, to tell when they change."""
        for topic in sorted(set(topics) - self._noted):
            self._noted.add(topic)
            self._waker.tasks.start(self._look(topic, [run]))

    async def check(self) -> None:
        # A call that has only just been decided may still be on its way.
        settled = self._waker.now() - CHECK_INTERVAL / 2
        for topic in self._frames.awaited(Wait.CALLEE, settled):
            runs = [run for run, _ in self._frames.waiting_for(Wait.CALLEE, topic, settled)]
            for before, among in await self._look(topic, runs):
                await self._resend(topic, min(before, settled), among)

    async def resend_all(self) -> None:
        """Replies were lost. A callee that has answered says so, and its caller stops waiting."""
        for topic in self._frames.awaited(Wait.CALLEE):
            await self._resend(topic, inf)

    async def _look(self, topic: str, runs: list[str]) -> list[tuple[float, set[str]]]:
        """Give runs, and the time before which their calls to this topic may be gone."""
        with suppress(CalfkitError):  # The next check tries again.
            if info := (await self._transport.describe([topic])).get(topic):
                placed = defaultdict(set)
                for run in runs:
                    placed[partition_of(run.encode(), info.partitions)].add(run)
                return [
                    (await self._look_at(TopicPartition(topic, number), info), among)
                    for number, among in placed.items()
                ]
            return [(inf, set(runs))]
        return []

    async def _look_at(self, partition: TopicPartition, info: TopicInfo) -> float:
        span = await self._transport.offsets(partition)
        log = self._logs.setdefault(partition, _Log(info.id))
        return log.see(info.id, span, self._waker.now())

    async def _resend(self, topic: str, before: float, among: set[str] | None = None) -> None:
        for run, frame_id in self._frames.waiting_for(Wait.CALLEE, topic, before):
            if among is None or run in among:
                self._frames.wait_anew(frame_id)
                await self._waker.signal(run, frame_id, resend=True)

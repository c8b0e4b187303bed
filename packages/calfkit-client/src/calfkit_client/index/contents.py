"""Fetches what a run said from the topics that it went through, as far as the reader may."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import Any, TypeAlias, TypeVar

from calfkit_client.broker.pieces import size_of, whole
from calfkit_client.broker.ranges import RangeReader
from calfkit_client.broker.transport import (
    Record,
    TopicPartition,
    Transport,
    describe_one,
    partition_of,
)
from calfkit_client.index.history import ApprovalHistory, CallHistory, RunHistory
from calfkit_client.index.reader import QUICK_TO_MOVE
from calfkit_core.content import transcript
from calfkit_core.content.history import raw_messages
from calfkit_core.content.parts import ContentPart, TextPart
from calfkit_core.exceptions import CalfkitError
from calfkit_core.faults import ErrorReport
from calfkit_core.formats import wire
from calfkit_core.formats.run_events import StepEvent
from calfkit_core.formats.run_rows import EXCERPT_HEADER, Excerpt, RunRow
from calfkit_core.formats.topics import NodeTopics, is_made_by_reader
from calfkit_core.formats.wire import (
    CallMessage,
    Decision,
    Envelope,
    EventMessage,
    ReplyMessage,
    SignalMessage,
    ToolCallRef,
)
from calfkit_core.values import json_text

Result: TypeAlias = list[ContentPart] | ErrorReport
_Message = TypeVar("_Message", bound=Envelope)

_EARLY = 2.0
"""A broker may stamp records by its own clock."""
_LATE = 120.0
"""After a crash, a step's outputs are sent by the partition's next owner."""
_PATIENCE = 5.0
_FIRST_READ = 256
_LARGEST_SHOWN = 16 * 1024 * 1024


@dataclass
class _Shelf:
    """What has been read of a partition: the run's messages, and the times that were covered."""

    stored: range
    messages: dict[int, tuple[float, Envelope]] = field(default_factory=dict)
    since: float = inf
    reached: float = -inf
    position: int = 0


class Contents:
    """Each look goes straight to the time that the index gives. What is not found is `None`."""

    def __init__(self, transport: Transport, correlation_id: str, *, is_erased: bool) -> None:
        self.is_erased = is_erased
        self.unread: set[str] = set()
        """The topics that are gone, or that this user may not read."""
        self._transport = transport
        self._key = correlation_id.encode()
        self._reader = RangeReader(transport, _PATIENCE, QUICK_TO_MOVE)
        self._shelves: dict[str, dict[TopicPartition, _Shelf]] = {}

    async def aclose(self) -> None:
        await self._reader.close()

    async def prompt(self, run: RunHistory) -> str | None:
        first = run.frames[0].rows[0]
        if first.inbox is None:
            # A record that was queued may be made into a prompt only when its turn comes.
            for row in run.frames[0].rows[:2]:
                if (excerpt := await self._excerpt(row)) and excerpt.prompt is not None:
                    return json_text(excerpt.prompt)
            return None
        topic, at = _topics_of(first).input, run.start.at
        call = await self._find(topic, at, CallMessage, lambda c: not c.resumes, first.partition)
        return _prompt_of(call) if call else None

    async def answer(self, run: RunHistory) -> Result | None:
        last = run.last
        if last.inbox is None or is_made_by_reader(last.inbox):
            excerpt = await self._excerpt(last) if last.end else None
            return (excerpt.fault or excerpt.answer) if excerpt else None
        reply = last.end and await self._find(
            last.inbox, last.timing.latest, ReplyMessage, lambda r: _is_answer_of(r, last)
        )
        return (reply.report or reply.parts) if reply else None

    async def arguments(self, call: CallHistory) -> ToolCallRef | None:
        if not (call.made_in in call.sent_in and call.callee.topic):
            excerpt = await self._excerpt(call.made_in)
            return (excerpt.held or {}).get(call.id) if excerpt else None
        at = call.made_in.timing.latest
        sent = await self._find(call.callee.topic, at, CallMessage, lambda c: c.frame_id == call.id)
        return _request_of(sent, call) if sent else None

    async def result(self, call: CallHistory) -> Result | None:
        if (row := call.heard_in) is None:
            return None
        if row is call.made_in:
            excerpt = await self._excerpt(row)
            return (excerpt.refusals or {}).get(call.id) if excerpt else None
        where = _topics_of(row).returns, row.timing.arrived
        if call.outcome == "denied":
            last = next(reversed(call.approvals.values()), None)
            denial = last and (decision := await self.decision(last)) and decision.deny
            return [TextPart(denial.reason)] if denial and denial.reason else None
        reply = await self._find(
            *where,
            ReplyMessage,
            lambda r: r.call_id == call.id and (r.report is None) >= (call.outcome == "success"),
            row.partition,
        )
        return (reply.report or reply.parts) if reply else None

    async def decision(self, approval: ApprovalHistory) -> Decision | None:
        if (row := approval.decided_in) is None:
            return None
        signal = await self._find(
            _topics_of(row).returns,
            row.timing.arrived,
            SignalMessage,
            lambda signal: signal.approval_id == approval.id,
            row.partition,
        )
        return signal.decision if signal else None

    async def events(self, rows: list[RunRow]) -> list[tuple[float, StepEvent]]:
        """Give what these steps streamed, if their inbox is still there."""
        found: dict[object, tuple[float, StepEvent]] = {}
        for row in sorted(rows, key=lambda row: row.timing.began):
            until = row.timing.ended or self._transport.now()
            for place, shelf in (await self._open(row.inbox) if row.inbox else {}).items():
                await self._read(place, shelf, row.timing.began, until + _EARLY, lambda: False)
        for inbox in {row.inbox for row in rows}:
            for place, shelf in self._shelves.get(inbox or "", {}).items():
                for offset, (at, message) in shelf.messages.items():
                    if isinstance(message, EventMessage):
                        found[at, place, offset] = at, message.event
        return [found[key] for key in sorted(found)]  # type: ignore[type-var]

    async def _excerpt(self, row: RunRow) -> Excerpt | None:
        def is_of_row(excerpt: Excerpt) -> bool:
            return (excerpt.of_frame, excerpt.step) == (row.frame_id, row.step)

        topic = _topics_of(row).returns
        return await self._find(topic, row.timing.latest, Excerpt, is_of_row, row.partition)

    async def _find(
        self,
        topic: str,
        at: float,
        kind: type[_Message],
        matches: Callable[[_Message], bool],
        partition: int | None = None,
    ) -> _Message | None:
        """Return the match that was written nearest to this time."""
        shelves = await self._open(topic)
        likely = partition_of(self._key, len(shelves) or 1) if partition is None else partition
        for place in sorted(shelves, key=lambda place: place.partition != likely):

            def found(shelf: _Shelf = shelves[place]) -> _Message | None:
                near = [
                    (abs(written - at), message)
                    for written, message in shelf.messages.values()
                    if written >= at - _EARLY and isinstance(message, kind) and matches(message)
                ]
                return min(near, key=lambda each: each[0])[1] if near else None

            await self._read(place, shelves[place], at, at + _LATE, found)
            if (message := found()) or partition is not None:
                return message
        return None

    async def _open(self, topic: str) -> dict[TopicPartition, _Shelf]:
        if self.is_erased:
            return {}
        if topic not in self._shelves:
            shelves = self._shelves[topic] = {}
            with suppress(CalfkitError):
                info = await describe_one(self._transport, topic)
                for number in range(info.partitions if info else 0):
                    place = TopicPartition(topic, number)
                    shelves[place] = _Shelf(await self._transport.offsets(place))
            if not shelves:
                self.unread.add(topic)
        return self._shelves[topic]

    async def _read(
        self,
        place: TopicPartition,
        shelf: _Shelf,
        since: float,
        until: float,
        is_enough: Callable[[], object],
    ) -> None:
        if place.topic in self.unread:
            return
        since, count = since - _EARLY, _FIRST_READ
        try:
            if not shelf.since <= since <= shelf.reached:
                first = await self._transport.offset_at(place, since)
                shelf.position = shelf.stored.stop if first is None else first
                shelf.since = shelf.reached = since
            while shelf.position < shelf.stored.stop and shelf.reached <= until:
                if shelf.reached > since + _EARLY and is_enough():
                    return
                offsets = range(shelf.position, min(shelf.position + count, shelf.stored.stop))
                await self._read_range(place, shelf, offsets)
                shelf.position, count = offsets.stop, 2 * count
        except (CalfkitError, TimeoutError):
            self.unread.add(place.topic)
        if shelf.position >= shelf.stored.stop:
            shelf.reached = inf

    async def _read_range(self, place: TopicPartition, shelf: _Shelf, offsets: range) -> None:
        own: list[Record] = []

        def note(record: Record) -> None:
            shelf.reached = record.timestamp / 1000
            if record.key == self._key and size_of(record) <= _LARGEST_SHOWN:
                own.append(record)

        await self._reader.read(place, offsets, note)
        for record in own:
            is_excerpt = any(name == EXCERPT_HEADER for name, _ in record.headers)
            decode: Any = Excerpt.model_validate_json if is_excerpt else wire.decode
            value = (await whole(self._transport, record)).value
            with suppress(ValueError):
                shelf.messages[record.offset] = record.timestamp / 1000, decode(value)


def _topics_of(row: RunRow) -> NodeTopics:
    return NodeTopics.of(row.kind, row.node)


def _is_answer_of(reply: ReplyMessage, row: RunRow) -> bool:
    # A turn that was handed off is answered in its peer's name.
    is_its_own = reply.emitter_node_id == row.node or reply.call_id == row.frame_id
    return is_its_own and reply.attempt == row.attempt


def _prompt_of(call: CallMessage) -> str | None:
    if call.body is not None:
        return json_text(call.body)
    last = list(raw_messages(call.state.message_history))[-1:] if call.state else []
    return "\n".join(m.content for raw in last for m in transcript.to_messages(raw)) or None


def _request_of(sent: CallMessage, call: CallHistory) -> ToolCallRef:
    with suppress(ValueError):
        return ToolCallRef.model_validate(sent.body)
    return ToolCallRef(name=call.callee.name or "", args={"message": _prompt_of(sent)})

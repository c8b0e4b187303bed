"""Records that no node could handle, kept whole with the reason."""

from contextlib import suppress
from dataclasses import dataclass

from pydantic import Field, ValidationError

from calfkit_client.broker.pieces import send_value, whole
from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.transport import Headers, Record, TopicPartition, Transport, describe_one
from calfkit_client.connection import Connection
from calfkit_core.content.parts import explain
from calfkit_core.exceptions import ForbiddenTopicError
from calfkit_core.faults import ErrorReport
from calfkit_core.formats import wire
from calfkit_core.formats.namespace import Namespace
from calfkit_core.formats.topics import DEAD_LETTERS
from calfkit_core.formats.wire import CallMessage
from calfkit_core.ids import new_id
from calfkit_core.logs import get_logger
from calfkit_core.values import Versioned

logger = get_logger("client")

DEAD_HEADER = "calf.dead"
ORIGIN_HEADER = "calf.origin"
REPLAY_HEADER = "calf.replay"

_PARTITION = TopicPartition(DEAD_LETTERS, 0)


class Origin(Versioned):
    """Where a record was first written. One forwarded from a public topic has it as a header."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: str | None = Field(default=None, pattern="^([0-9a-f]{2})*$")
    namespace: str | None = None
    """That of the node which took it from a public topic."""
    home: int | None = Field(default=None, ge=0)
    """The partition of that node's input which keeps the order of its key."""

    def derive_id(self, *parts: str | int) -> str:
        """Namespaces that read the same record each make ids of their own from it."""
        return Namespace(self.namespace).derive_id(self.topic, *parts)

    @classmethod
    def of(cls, record: Record) -> "Origin":
        for name, value in record.headers:
            if name == ORIGIN_HEADER:
                try:
                    return cls.model_validate_json(value)
                except ValidationError:
                    break
        return cls.at(record)

    @classmethod
    def at(cls, record: Record) -> "Origin":
        return cls(
            topic=record.topic,
            partition=record.partition,
            offset=record.offset,
            timestamp=record.timestamp,
            key=None if record.key is None else record.key.hex(),
        )


class Cause(Versioned):
    """The header of a dead letter, whose key and value are those of the record that failed."""

    node: str
    report: ErrorReport
    origin: Origin | None = None
    replay_to: str | None = None
    """The node's input, unless the value is not one that could be handled again."""


@dataclass(frozen=True, slots=True)
class DeadLetter:
    cause: Cause
    record: Record

    @property
    def is_replayable(self) -> bool:
        return self.cause.replay_to is not None and self.cause.origin is not None


def producers_headers(record: Record) -> Headers:
    return [(name, value) for name, value in record.headers if not name.startswith("calf.")]


async def dead_letter_ids(transport: Transport) -> range:
    """A letter's id is its offset."""
    await transport.start()
    if await transport.describe([DEAD_LETTERS]):
        return await transport.offsets(_PARTITION)
    transport.check_allowed(DEAD_LETTERS)
    return range(0)


async def read_dead_letters(transport: Transport, ids: range | None = None) -> list[DeadLetter]:
    """Read them all, or some of those that `dead_letter_ids` gave."""
    letters: list[DeadLetter] = []

    def collect(record: Record) -> None:
        if header := dict(record.headers).get(DEAD_HEADER):
            try:
                letters.append(DeadLetter(Cause.model_validate_json(header), record))
            except ValidationError as error:
                logger.warning("Cannot read dead letter %d: %r", record.offset, explain(error))

    ids = await dead_letter_ids(transport) if ids is None else ids
    await read_range(transport, _PARTITION, ids, collect)
    return letters


async def visible_dead_letters(
    connection: Connection, ids: range | None = None
) -> list[DeadLetter]:
    """Leave out those of conversations that were erased, as far as this user can tell."""
    if letters := await read_dead_letters(connection.transport, ids):
        records = [letter.record for letter in letters]
        runs = [((r.key or b"").decode(errors="replace"), r.timestamp / 1000) for r in records]
        with suppress(ForbiddenTopicError):
            erased = await connection.index.erased(runs)
            return [letter for letter, is_gone in zip(letters, erased, strict=True) if not is_gone]
    return letters


async def replay(transport: Transport, letter: DeadLetter) -> None:
    """Give the record to its node again, as a new frame with the same idempotency keys."""
    cause, record = letter.cause, await whole(transport, letter.record)
    if cause.replay_to is None or cause.origin is None:
        raise ValueError(f"Dead letter {record.offset} holds no call, so it cannot be replayed.")
    headers = [*producers_headers(record), (REPLAY_HEADER, new_id().encode())]
    if cause.origin.topic != cause.replay_to:
        headers.append((ORIGIN_HEADER, cause.origin.encode()))
    # A turn must go to the partition that has its conversation, and a record to that of its key.
    partition = cause.origin.partition if _is_turn(record) else cause.origin.home
    info = await describe_one(transport, cause.replay_to)
    if info and partition is not None and partition >= info.partitions:
        partition = None  # The topic was made anew, and smaller.
    key = record.key or b""
    await send_value(
        transport, cause.replay_to, key, record.value, partition=partition, headers=headers
    )


def _is_turn(record: Record) -> bool:
    with suppress(ValueError):
        return isinstance(call := wire.decode(record.value), CallMessage) and bool(call.turn_of)
    return False

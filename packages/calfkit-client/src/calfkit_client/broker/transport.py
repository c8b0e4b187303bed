"""The little that Calfkit asks of a broker. Kafka and the in-memory test broker both supply it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from calfkit_client.broker.clock import Clock
from calfkit_core.exceptions import MissingTopicsError, TopicConfigError
from calfkit_core.limits import check_count

Headers: TypeAlias = Sequence[tuple[str, bytes]]

_LONGEST_ID = 256


class TopicPartition(NamedTuple):
    topic: str
    partition: int


class Record(Protocol):
    """A record that was read. `timestamp` is in milliseconds."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


@dataclass(slots=True)
class PlainRecord:
    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


JumpCause: TypeAlias = Literal["deleted", "remade", "expired", "unreadable", "empty", "halted"]


class Jump(NamedTuple):
    """A reader goes on from `offset` instead of `start`, and delivers nothing for the move.

    deleted: the topic is gone, and the reader waits for it to return.
    remade: this is another log, in which old offsets mean nothing. A record that was delivered
        just before the reader noticed may come again.
    expired: retention has removed these offsets.
    unreadable: they could not be decoded.
    empty: they hold only the markers of transactions, and aborted records.
    halted: the next batch needs a codec that is not installed, so the reader stays where it is.
    """

    cause: JumpCause
    start: int
    offset: int
    topic_id: str | None


def missing_codec(topic: str) -> TopicConfigError:
    """Say why a reader has halted."""
    return TopicConfigError(
        f"Cannot read on in {topic!r}, which is compressed with snappy, lz4 or zstd. "
        "Install 'calfkit-client[codecs]', and start this process again."
    )


OnRecords: TypeAlias = Callable[[TopicPartition, Sequence[Record]], None]
OnJump: TypeAlias = Callable[[TopicPartition, Jump], None]
OnRow: TypeAlias = Callable[[str, bytes | None], None]


@dataclass(frozen=True, slots=True)
class TopicSpec:
    """A topic to create. With no `replicas`, it gets three, or one on each broker if fewer.

    With three or more, a write must reach two of them, unless `configs` says otherwise.
    """

    name: str
    partitions: int
    replicas: int | None
    configs: Mapping[str, str]
    optional: Sequence[Collection[str]] = ()
    """Settings to do without if the cluster refuses them, the least needed first."""


@dataclass(frozen=True, slots=True)
class TopicInfo:
    partitions: int
    replicas: int
    id: str | None = field(default=None, compare=False)
    """Changes when the topic is made anew. Not every broker has one."""


class GroupInfo(NamedTuple):
    members: int
    offsets: dict[TopicPartition, int]


class Trouble(NamedTuple):
    text: str
    is_stuck: bool
    """The cluster answers, yet this process does not get through. Another one might."""


@dataclass(frozen=True, slots=True)
class ProvisionReport:
    """What became of each topic."""

    created: list[str] = field(default_factory=list)
    existing: list[str] = field(default_factory=list)
    unauthorized: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class KTableReaderTuning:
    """How long a reader waits for news. Lower values make catching up quicker and idling dearer."""

    poll_timeout_ms: int | None = None
    fetch_max_wait_ms: int | None = None

    def __post_init__(self) -> None:
        for name in ("poll_timeout_ms", "fetch_max_wait_ms"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))


class Reader(Protocol):
    """Reads chosen partitions in the background, and rides out a broker's absence."""

    def follow(self, partition: TopicPartition, offset: int, topic_id: str | None = None) -> None:
        """Read from an offset. `topic_id` is what the topic had when the offset was noted."""

    def drop(self, partition: TopicPartition) -> None: ...

    def pause(self, partition: TopicPartition) -> None: ...

    def resume(self, partition: TopicPartition) -> None: ...

    async def close(self) -> None: ...


class GroupListener(Protocol):
    async def before_rebalance(self) -> None:
        """Any partition may be about to move. The group waits for this to return."""

    async def assigned(self, membership: "Membership", partitions: list[TopicPartition]) -> None:
        """These are now the member's partitions. Equal numbers of its topics come together.

        It is called again when a topic grows, vanishes or returns.
        """


class Membership(Protocol):
    """A place in a consumer group. It decides who owns a partition, and reads nothing."""

    async def committed(self, partition: TopicPartition) -> int | None: ...

    async def commit(self, offsets: Mapping[TopicPartition, int]) -> bool:
        """Return whether the group took the offsets, which it does only from their owner."""

    async def leave(self) -> None: ...


class Watch(Protocol):
    """A live reading of a one-partition table."""

    async def sync(self) -> None:
        """Return once every row written before this call has been seen."""

    async def close(self) -> None: ...


class Transport(Protocol):
    """A connection to a broker.

    `MeshUnavailableError` means that trying again may work, and that a write may have landed.
    `MissingTopicsError`, `TopicConfigError` and aiokafka's `MessageSizeTooLargeError` are final.
    """

    @property
    def max_message_bytes(self) -> int:
        """Of one record."""

    @property
    def sends_pieces(self) -> bool:
        """Whether a message may be larger than a record. Not if the user has set the limit."""

    @property
    def waits_for_replicas(self) -> bool: ...

    @property
    def clock(self) -> Clock: ...

    def troubles(self) -> list[Trouble]:
        """Say what keeps this connection from making progress, without asking the broker."""

    def check_allowed(self, topic: str) -> None:
        """Raise `ForbiddenTopicError` if it was for ACLs that `describe` last left this out."""

    def now(self) -> float:
        """Seconds since the Unix epoch."""

    def fork(
        self,
        *,
        servers: str | None = None,
        producer: Mapping[str, Any] | None = None,
        consumer: Mapping[str, Any] | None = None,
    ) -> "Transport":
        """Return an unstarted connection with the same settings, but for those given."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    async def send(
        self,
        topic: str,
        key: bytes | None,
        value: bytes | None,
        *,
        partition: int | None = None,
        headers: Headers = (),
    ) -> int:
        """Write a record, by default to its key's partition. Its offset is the acknowledgement."""

    async def append(
        self, partition: TopicPartition, records: Sequence[tuple[bytes, bytes | None]]
    ) -> list[int]:
        """Write records and return their offsets. None lands unless those before it have."""

    async def describe(self, topics: Sequence[str]) -> dict[str, TopicInfo]:
        """Describe those of the topics that exist, without causing any to be created."""

    async def topics(self) -> list[str]:
        """List the topics that this user may see."""

    async def groups(self) -> list[str]:
        """List the consumer groups that this user may see."""

    async def group(self, name: str, partitions: Sequence[TopicPartition] | None) -> GroupInfo:
        """Count a group's members, and give its offsets for these partitions, or for all."""

    async def configs(self, topic: str) -> Mapping[str, str] | None:
        """Return a topic's settings, or `None` if the broker will not show them."""

    async def create(self, topics: Sequence[TopicSpec], timeout_ms: int) -> ProvisionReport: ...

    async def amend(self, topic: TopicSpec) -> None:
        """Give a topic this many partitions at least.

        With `configs`, also fix one that has another policy, or that was made with no settings.
        """

    async def auto_create(self, topics: Sequence[str]) -> None:
        """Ask for topics as any Kafka client does, so that a broker set to create them will."""

    async def delete(self, topic: str) -> None: ...

    async def offsets(self, partition: TopicPartition) -> range:
        """Return the offsets that a partition spans now."""

    async def offset_at(self, partition: TopicPartition, time: float) -> int | None:
        """Return an offset before which all records are older than this. `None` if all are."""

    def reader(
        self,
        on_records: OnRecords,
        tuning: KTableReaderTuning | None = None,
        on_jump: OnJump | None = None,
    ) -> Reader: ...

    async def join(self, group: str, topics: Sequence[str], listener: GroupListener) -> Membership:
        """Join a group, and return after the first call of `listener.assigned`."""

    async def watch(
        self,
        topic: str,
        on_row: OnRow,
        tuning: KTableReaderTuning,
        timeout: float,
        on_wipe: Callable[[], None] | None = None,
        *,
        is_log: bool = False,
    ) -> Watch:
        """Give `on_row` every row so far before returning, and later ones as they come.

        `on_wipe` hears that the topic was deleted or made anew, so that those rows are void.
        A table is also kept in memory, and after an outage gives only each key's latest row. With
        `is_log` nothing is kept, and every row is given once.
        """


def partition_of(key: bytes, count: int) -> int:
    """Place a key as Kafka's own clients do."""
    return (_hash_of_id if len(key) <= _LONGEST_ID else _hash_of)(key) % count


def _hash_of(key: bytes) -> int:
    from aiokafka.partitioner import murmur2

    return int(murmur2(key) & 0x7FFFFFFF)


_hash_of_id = lru_cache(1024)(_hash_of)
"""The hash is written in Python, and a run's id is placed several times."""


async def describe_one(transport: Transport, topic: str) -> TopicInfo | None:
    return (await transport.describe([topic])).get(topic)


async def describe_existing(transport: Transport, topic: str) -> TopicInfo:
    """Describe a topic, or raise that it is missing or forbidden."""
    if (info := await describe_one(transport, topic)) is None:
        transport.check_allowed(topic)
        raise MissingTopicsError([topic])
    return info

"""A transport that is confined to a namespace. Plain names go in, and plain names come out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from calfkit_client.broker.transport import (
    GroupInfo,
    GroupListener,
    Headers,
    Jump,
    KTableReaderTuning,
    Membership,
    OnJump,
    OnRecords,
    OnRow,
    PlainRecord,
    ProvisionReport,
    Reader,
    Record,
    TopicInfo,
    TopicPartition,
    TopicSpec,
    Transport,
    Trouble,
    Watch,
)
from calfkit_core.exceptions import MissingTopicsError, TopicConfigError
from calfkit_core.formats.namespace import NAMESPACE_HEADER, Namespace
from calfkit_core.formats.topics import is_calfkits


def confined(broker: Transport, namespace: Namespace) -> Transport:
    return NamespacedTransport(broker, namespace) if namespace.name else broker


class NamespacedTransport:
    """Prefixes Calfkit's topics and every group. The text of an error has the broker's names."""

    def __init__(self, broker: Transport, namespace: Namespace) -> None:
        self._broker = broker
        self.clock = broker.clock
        self._namespace = namespace
        self._topic = namespace.topic

    @property
    def max_message_bytes(self) -> int:
        return self._broker.max_message_bytes

    @property
    def sends_pieces(self) -> bool:
        return self._broker.sends_pieces

    @property
    def waits_for_replicas(self) -> bool:
        return self._broker.waits_for_replicas

    def troubles(self) -> list[Trouble]:
        return self._broker.troubles()

    def check_allowed(self, topic: str) -> None:
        with self._plain_errors():
            self._broker.check_allowed(self._topic(topic))

    def now(self) -> float:
        return self._broker.now()

    def fork(self, **changes: Any) -> Transport:
        return NamespacedTransport(self._broker.fork(**changes), self._namespace)

    async def start(self) -> None:
        await self._broker.start()

    async def close(self) -> None:
        await self._broker.close()

    async def send(
        self,
        topic: str,
        key: bytes | None,
        value: bytes | None,
        *,
        partition: int | None = None,
        headers: Headers = (),
    ) -> int:
        if self._namespace.is_anothers(topic):
            raise TopicConfigError(
                f"The namespace {self._namespace.name!r} may not write to {topic!r}, which is "
                "named like a topic of another. To reach another, use a topic of your own."
            )
        if not is_calfkits(self._namespace.plain(topic)):
            headers = [*headers, (NAMESPACE_HEADER, str(self._namespace.name).encode())]
        with self._plain_errors():
            return await self._broker.send(
                self._topic(topic), key, value, partition=partition, headers=headers
            )

    async def append(
        self, partition: TopicPartition, records: Sequence[tuple[bytes, bytes | None]]
    ) -> list[int]:
        with self._plain_errors():
            return await self._broker.append(self._names().real(partition), records)

    async def describe(self, topics: Sequence[str]) -> dict[str, TopicInfo]:
        with self._plain_errors():
            found = await self._broker.describe(list(map(self._topic, topics)))
        return {topic: found[self._topic(topic)] for topic in topics if self._topic(topic) in found}

    async def topics(self) -> list[str]:
        return [
            self._namespace.plain(topic)
            for topic in await self._broker.topics()
            if not (is_calfkits(topic) or self._namespace.is_anothers(topic))
        ]

    async def groups(self) -> list[str]:
        prefix = self._namespace.group("")
        return [g.removeprefix(prefix) for g in await self._broker.groups() if g.startswith(prefix)]

    async def group(self, name: str, partitions: Sequence[TopicPartition] | None) -> GroupInfo:
        names = self._names()
        asked = None if partitions is None else list(map(names.real, partitions))
        found = await self._broker.group(self._namespace.group(name), asked)
        return found._replace(offsets={names.plain(p): at for p, at in found.offsets.items()})

    async def configs(self, topic: str) -> Mapping[str, str] | None:
        with self._plain_errors():
            return await self._broker.configs(self._topic(topic))

    async def create(self, topics: Sequence[TopicSpec], timeout_ms: int) -> ProvisionReport:
        plain = {self._topic(spec.name): spec.name for spec in topics}
        made = await self._broker.create(list(map(self._spec, topics)), timeout_ms)
        # Those that were refused keep the name that an ACL must be given for.
        created, existing = [plain[t] for t in made.created], [plain[t] for t in made.existing]
        return replace(made, created=created, existing=existing)

    async def amend(self, topic: TopicSpec) -> None:
        with self._plain_errors():
            await self._broker.amend(self._spec(topic))

    async def auto_create(self, topics: Sequence[str]) -> None:
        await self._broker.auto_create(list(map(self._topic, topics)))

    async def delete(self, topic: str) -> None:
        with self._plain_errors():
            await self._broker.delete(self._topic(topic))

    async def offsets(self, partition: TopicPartition) -> range:
        with self._plain_errors():
            return await self._broker.offsets(self._names().real(partition))

    async def offset_at(self, partition: TopicPartition, time: float) -> int | None:
        with self._plain_errors():
            return await self._broker.offset_at(self._names().real(partition), time)

    def reader(
        self,
        on_records: OnRecords,
        tuning: KTableReaderTuning | None = None,
        on_jump: OnJump | None = None,
    ) -> Reader:
        names = self._names()

        def hear(real: TopicPartition, records: Sequence[Record]) -> None:
            at = names.plain(real)
            on_records(
                at,
                [
                    PlainRecord(*at, r.offset, r.timestamp, r.key, r.value, r.headers)
                    for r in records
                ],
            )

        def jump(real: TopicPartition, moved: Jump) -> None:
            if on_jump:
                on_jump(names.plain(real), moved)

        return _Reader(self._broker.reader(hear, tuning, jump if on_jump else None), names)

    async def join(self, group: str, topics: Sequence[str], listener: GroupListener) -> Membership:
        names = self._names()
        member = _Member(listener, names)
        real = [names.real(TopicPartition(topic, 0)).topic for topic in topics]
        with self._plain_errors():
            member.membership = await self._broker.join(self._namespace.group(group), real, member)
        return member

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
        with self._plain_errors():
            return await self._broker.watch(
                self._topic(topic), on_row, tuning, timeout, on_wipe, is_log=is_log
            )

    def _spec(self, spec: TopicSpec) -> TopicSpec:
        return replace(spec, name=self._topic(spec.name))

    def _names(self) -> "_Names":
        return _Names(self._namespace)

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except MissingTopicsError as error:
            error.topics = list(map(self._namespace.plain, error.topics))
            raise


class _Names:
    """Gives a topic back under the name that it was asked for by, which may have the prefix."""

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._asked: dict[str, str] = {}

    def real(self, partition: TopicPartition) -> TopicPartition:
        topic = self._namespace.topic(partition.topic)
        self._asked[topic] = partition.topic
        return TopicPartition(topic, partition.partition)

    def plain(self, partition: TopicPartition) -> TopicPartition:
        topic = self._asked.get(partition.topic) or self._namespace.plain(partition.topic)
        return TopicPartition(topic, partition.partition)


class _Reader:
    def __init__(self, reader: Reader, names: _Names) -> None:
        self._reader = reader
        self._real = names.real

    def follow(self, partition: TopicPartition, offset: int, topic_id: str | None = None) -> None:
        self._reader.follow(self._real(partition), offset, topic_id)

    def drop(self, partition: TopicPartition) -> None:
        self._reader.drop(self._real(partition))

    def pause(self, partition: TopicPartition) -> None:
        self._reader.pause(self._real(partition))

    def resume(self, partition: TopicPartition) -> None:
        self._reader.resume(self._real(partition))

    async def close(self) -> None:
        await self._reader.close()


class _Member:
    """The group's listener, and the listener's membership."""

    membership: Membership

    def __init__(self, listener: GroupListener, names: _Names) -> None:
        self._listener = listener
        self._names = names

    async def before_rebalance(self) -> None:
        await self._listener.before_rebalance()

    async def assigned(self, membership: Membership, partitions: list[TopicPartition]) -> None:
        self.membership = membership
        await self._listener.assigned(self, list(map(self._names.plain, partitions)))

    async def committed(self, partition: TopicPartition) -> int | None:
        return await self.membership.committed(self._names.real(partition))

    async def commit(self, offsets: Mapping[TopicPartition, int]) -> bool:
        return await self.membership.commit({self._names.real(p): at for p, at in offsets.items()})

    async def leave(self) -> None:
        await self.membership.leave()

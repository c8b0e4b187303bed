"""What the cluster is like now. Asking every second also shows when connections go silent."""

import asyncio
import random
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from aiokafka import errors
from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.offset import OffsetRequest

from calfkit_client.broker.kafka.closing import close_later
from calfkit_client.broker.kafka.errors import translated
from calfkit_client.broker.kafka.line import NO_ANSWER, Line, Link, key_error_as_timeout
from calfkit_client.broker.kafka.options import KafkaOptions
from calfkit_client.broker.kafka.protocol import Metadata, TopicLayout, TopicsRequest
from calfkit_client.broker.kafka.troubles import Troubles
from calfkit_client.broker.transport import TopicPartition
from calfkit_core.exceptions import MissingTopicsError
from calfkit_core.logs import get_logger
from calfkit_core.polling import poll

logger = get_logger("kafka")

FIRST, LAST = -2, -1
# Brokers hear of a change one by one. Looks are counted, not timed, since a process that was
# paused would otherwise take a single old answer as final.
LOOKS = 10
_PULSE = 1.0
_SILENT_PULSES = 4
_ASK_ANOTHER_AFTER = 0.5
_NEW_CONNECTION_TIMEOUT = 5.0
_ABSENT = (None, errors.UnknownTopicOrPartitionError.errno)


class Cluster:
    """`layouts` is as the last look found it, and at most a pulse old for the topics `watched`."""

    def __init__(self, options: KafkaOptions) -> None:
        self.link = Link(options)
        self.troubles = Troubles(options.request_timeout)
        self.layouts: dict[str, TopicLayout] = {}
        self.forbidden: set[str] = set()
        self.brokers: dict[int, str] = {}
        self.watched: dict[Hashable, Callable[[], Iterable[str]]] = {}
        self._line = Line(
            self.link,
            lambda: AIOKafkaClient(**self.link.with_servers(self.link.options.admin())),
            AIOKafkaClient.bootstrap,
            AIOKafkaClient.close,
        )
        self._unanswered_pulses = 0
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> str | None:
        """Connect, and return the cluster's id."""
        await self._line.connect()
        cluster_id = (await self.look([])).cluster_id
        self._start_task(self._pulse())
        self._start_task(self._listen_for_silence())
        return cluster_id

    async def close(self) -> None:
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(self._line.close(), *tasks, return_exceptions=True)

    async def look(self, topics: Collection[str] | None) -> Metadata:
        """Ask any broker about these topics, or about all. It may be behind the others."""
        try:
            return await self._line.ask(partial(self._look, topics))
        except NO_ANSWER:
            self.link.live_servers = []  # They may all have moved.
            raise

    async def describe(
        self, topics: Iterable[str], *, expected: bool = False
    ) -> dict[str, TopicLayout]:
        """Bring `layouts` up to date. That a topic is gone or new is believed only if it lasts."""
        wanted = unsettled = set(topics)
        looks = count(1)

        async def are_all_settled() -> bool:
            nonlocal unsettled
            seen = await self.look(unsettled)
            is_sure = next(looks) >= min(5 * len(seen.brokers), 2 * LOOKS)
            doubtful = {
                t for t in unsettled if not is_sure and self._is_in_doubt(seen, t, expected)
            }
            for topic in unsettled - doubtful:
                self._accept(seen, topic)
            unsettled = doubtful
            return not unsettled

        await poll(are_all_settled, every=0.05)
        return {topic: self.layouts[topic] for topic in wanted if topic in self.layouts}

    async def ask(self, request: Any) -> Any:
        return await self._line.ask(partial(self._ask_any, request))

    async def ask_leader(self, partition: TopicPartition, request: Any) -> Any:
        """Return the answer about one partition, whose second field is Kafka's error code."""
        topic, number = partition
        cached = self.layouts.get(topic)

        async def ask() -> Any:
            nonlocal cached
            layout, cached = cached or await self._layout_with(partition), None
            if number in layout.leaders:
                with suppress(*NO_ANSWER):
                    [(_, [answer])] = (await self._ask(layout.leaders[number], request)).topics
                    if (error := errors.for_code(answer[1])) is errors.NoError:
                        return answer
                    if not (error.retriable or error is errors.UnknownError):
                        raise error(topic)
            return None

        async with asyncio.timeout(self.link.options.patience):
            return await poll(ask)

    async def offset(self, partition: TopicPartition, which: int, *, committed: bool) -> int:
        """Return the `FIRST` offset, a time's, or the `LAST`, if `committed` before open writes."""
        request = OffsetRequest(-1, committed, [(partition.topic, [(partition.partition, which)])])
        with translated(self.link.options, partition.topic):
            offset: int = (await self.ask_leader(partition, request))[3]
        return offset

    async def _layout_with(self, partition: TopicPartition) -> TopicLayout:
        topic = partition.topic
        layout = (await self.describe([topic], expected=True)).get(topic)
        if topic in self.forbidden:
            raise errors.TopicAuthorizationFailedError(topic)
        if not layout or layout.info.partitions <= partition.partition:
            raise MissingTopicsError([topic])
        return layout

    def _is_in_doubt(self, seen: Metadata, topic: str, expected: bool) -> bool:
        known, found = self.layouts.get(topic), seen.topics.get(topic)
        if found is None:
            return seen.errors.get(topic) in _ABSENT and (expected or known is not None)
        return known is not None and (
            found.info.id != known.info.id or found.info.partitions < known.info.partitions
        )

    def _accept(self, seen: Metadata, topic: str) -> None:
        self.forbidden.discard(topic)
        if topic in seen.topics:
            self.layouts[topic] = seen.topics[topic]
        elif seen.errors.get(topic) in _ABSENT:
            self.layouts.pop(topic, None)
        elif seen.errors[topic] == errors.TopicAuthorizationFailedError.errno:
            self.forbidden.add(topic)  # It may well be there still.

    async def _look(self, topics: Collection[str] | None, client: AIOKafkaClient) -> Metadata:
        request = TopicsRequest(None if topics is None else sorted(topics))
        seen = Metadata.of(await self._ask_any(request, client))
        if not seen.brokers:
            raise errors.NodeNotReadyError("the broker is still starting")
        self._unanswered_pulses = 0
        self.link.live_servers = list(seen.brokers.values())
        if self.brokers.items() - seen.brokers.items():
            self.link.hang_up()  # If the one that has left is frozen, nothing else would say so.
        elif seen.brokers.keys() - {broker.nodeId for broker in client.cluster.brokers()}:
            client.force_metadata_update()
        self.brokers = seen.brokers
        return seen

    async def _ask(self, broker: int, request: Any) -> Any:
        # One broker's failure is no reason to give up the connections to the others.
        async with self.link.deadline():
            return await key_error_as_timeout((await self._line.connect()).send(broker, request))

    async def _ask_any(self, request: Any, client: AIOKafkaClient) -> Any:
        """Ask one broker after another until any answers, without waiting out a silent one."""
        unasked = [broker.nodeId for broker in client.cluster.brokers()]
        random.shuffle(unasked)
        waiting: set[asyncio.Task[Any]] = set()
        failure: BaseException = errors.NodeNotReadyError("no broker is known")
        while unasked or waiting:
            if unasked:
                # One that is never answered runs on, until its timeout ends the connection.
                waiting.add(self._start_task(client.send(unasked.pop(), request)))
            timeout = _ASK_ANOTHER_AFTER if unasked else None
            done, waiting = await asyncio.wait(
                waiting, timeout=timeout, return_when="FIRST_COMPLETED"
            )
            for task in done:
                if not task.cancelled():
                    if task.exception() is None:
                        return task.result()
                    failure = task.exception() or failure
        raise failure

    async def _pulse(self) -> None:
        while True:
            await asyncio.sleep(_PULSE)
            topics = {topic for listed in self.watched.values() for topic in listed()}
            try:
                with translated(self.link.options):
                    found = await self.describe(topics)
            except Exception as error:
                self.troubles.note_cluster(str(error) or repr(error), is_whole=False)
            else:
                self.troubles.note_cluster(None, is_whole=all(t.is_whole for t in found.values()))

    async def _listen_for_silence(self) -> None:
        """When a new connection is answered before the old ones, something has forgotten those."""
        while True:
            await asyncio.sleep(_PULSE)
            self._unanswered_pulses += 1
            if self._unanswered_pulses <= _SILENT_PULSES:
                continue
            if not await self._can_connect():
                if self._unanswered_pulses:
                    servers = ", ".join(self.link.options.servers)
                    outage = f"The broker at {servers} does not answer. Check that it is running."
                    self.troubles.note_cluster(outage, is_whole=False)
            elif self._unanswered_pulses:
                logger.warning("The connections to the broker have gone silent. Making new ones.")
                self._unanswered_pulses = 0
                self.link.hang_up()

    async def _can_connect(self) -> bool:
        client = AIOKafkaClient(**self.link.options.admin())
        try:
            async with asyncio.timeout(_NEW_CONNECTION_TIMEOUT):
                await client.bootstrap()
        except (errors.KafkaError, OSError):
            return False
        finally:
            close_later(client.close())
        return True

    def _start_task(self, work: Any) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

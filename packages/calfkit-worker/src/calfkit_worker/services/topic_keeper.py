"""Makes sure of a worker's topics: before it serves, and again whenever one changes."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.transport import TopicInfo, TopicSpec, Transport
from calfkit_core.exceptions import MissingTopicsError, TopicConfigError
from calfkit_core.formats import topics as names
from calfkit_core.logs import get_logger
from calfkit_worker.contract.node import Node
from calfkit_worker.health import Harm, Problems, names_of
from calfkit_worker.tasks import SharedWork, all_of

logger = get_logger("worker")


class TopicKeeper:
    """The topics of one cluster. `listeners` hear the name of each that has lost its records."""

    def __init__(
        self,
        transport: Transport,
        topics: Topics,
        problems: Problems,
        nodes: Sequence[Node],
        shared: Sequence[str],
    ) -> None:
        self.listeners: list[Callable[[str], None]] = []
        self._transport = transport
        self._topics = topics
        self._problems = problems
        self._nodes = nodes
        self._wanted = list(dict.fromkeys([*(t for n in nodes for t in n.topic_names()), *shared]))
        self._seen: dict[str, TopicInfo] = {}
        self._to_remake: set[str] = set()
        self._losses: Counter[str] = Counter()
        self._repairs = SharedWork(self._repair)

    async def prepare(self) -> None:
        """Create what is missing. Raise if a node could not be served, or could lose runs."""
        await self._topics.require(filter(names.is_own, self._wanted))
        await self._topics.expect([topic for topic in self._wanted if not names.is_own(topic)])
        await self._look()
        await all_of([self._check_compaction(node.topics.journal) for node in self._nodes])
        for node in self._nodes:
            await self._even_out(node.topics)
        replicated = any(info.replicas > 1 for info in self._seen.values())
        if replicated and not self._transport.waits_for_replicas:
            logger.warning(
                "The topics are replicated, but the producer waits only for the leader, so a "
                "broker that fails can lose runs. Leave acks at its default, 'all'."
            )

    async def check(self) -> None:
        """Repair the topics that have changed, and report those that cannot be."""
        await self._repairs.run()

    def identity(self, topic: str) -> object:
        """Something that changes when a topic is deleted, even if it is made anew."""
        info = self._seen.get(topic)
        return info and (info.id or self._losses[topic])

    def lacking(self, own: names.NodeTopics, number: int) -> list[str]:
        """Those of a node's topics that did not have this partition at the last look."""
        return [t for t in own.names if t not in self._seen or self._seen[t].partitions <= number]

    async def _repair(self) -> None:
        await self._look()
        if gone := [t for t in self._to_remake - self._seen.keys() if names.is_own(t)]:
            with suppress(MissingTopicsError, TopicConfigError):  # Then each is tried alone.
                await self._topics.create(sorted(gone))
        for topic in self._wanted:
            if topic in self._to_remake or topic not in self._seen:
                await self._remake(topic)
            else:
                self._problems.clear(("topic", topic))
        for node in self._nodes:
            try:
                await self._even_out(node.topics)
            except TopicConfigError as error:
                sentence = f"{node.name!r} cannot serve all its partitions. {error}"
                self._problems.report(("sizes", node), Harm.NOT_READY, sentence)
            else:
                self._problems.clear(("sizes", node))

    async def _look(self) -> None:
        before, self._seen = self._seen, await self._transport.describe(self._wanted)
        lost = [t for t in before if t not in self._seen or self._seen[t].id != before[t].id]
        if lost:
            logger.warning("Topics were deleted, with all that they held: %s.", ", ".join(lost))
        self._to_remake.update(lost)
        self._losses.update(lost)
        for topic in lost:
            self._problems.note(
                ("lost", topic), Harm.NOT_READY, self._unusable(topic, "It was deleted.")
            )
            for listener in list(self.listeners):
                listener(topic)

    def _unusable(self, topic: str, cause: object) -> str:
        users = [node for node in self._nodes if topic in node.topic_names()] or self._nodes
        return f"The worker of {names_of(users)} cannot use {topic!r}. {cause}"

    async def _remake(self, topic: str) -> None:
        try:
            if names.is_own(topic):
                await self._topics.remake([topic])
            elif self._topics.provisioning:
                await self._topics.require([topic])
            elif topic not in self._seen:
                raise MissingTopicsError([topic])
        except (MissingTopicsError, TopicConfigError) as error:
            self._problems.report(("topic", topic), Harm.NOT_READY, self._unusable(topic, error))
        else:
            self._seen |= await self._transport.describe([topic])
            self._to_remake.discard(topic)
            self._problems.clear(("topic", topic))
        self._problems.clear(("lost", topic))

    async def _even_out(self, own: names.NodeTopics) -> None:
        """A call is journaled, and its replies come back, on the partition that it came in on."""
        sizes = {t: self._seen[t].partitions for t in own.names if t in self._seen}
        size = max(sizes.values(), default=0)
        for small in [topic for topic in sizes if sizes[topic] < size]:
            try:
                await self._transport.amend(TopicSpec(small, size, None, {}))
            except (MissingTopicsError, TopicConfigError) as error:
                large = max(sizes, key=sizes.__getitem__)
                raise TopicConfigError(
                    f"Topic {small!r} has {sizes[small]} partitions, but {large!r} has {size}. "
                    f"Raise it to {size}: the worker could not. {error}"
                ) from error
            logger.info("Raised %r to %d partitions, like its node's other topics.", small, size)
            self._seen |= await self._transport.describe([small])

    async def _check_compaction(self, journal: str) -> None:
        configs = await self._transport.configs(journal)
        if configs is None:
            advice = "Grant DescribeConfigs on it."
            logger.warning("Cannot check that %r is compacted. %s", journal, advice)
        elif (policy := configs.get("cleanup.policy") or "delete") != "compact":
            raise TopicConfigError(
                f"Topic {journal!r} has cleanup.policy={policy}, under which retention would "
                "delete runs that are still open. Set cleanup.policy=compact, then restart."
            )

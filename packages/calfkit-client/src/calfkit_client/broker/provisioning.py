"""Creates topics with the settings that their part in a run calls for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from calfkit_client.broker.transport import ProvisionReport, TopicInfo, TopicSpec, Transport
from calfkit_core.exceptions import MissingTopicsError
from calfkit_core.formats import topics as names
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.limits import check_count, check_topic
from calfkit_core.polling import poll

_MINUTE_MS = 60_000
_DAY_MS = 24 * 60 * _MINUTE_MS
_BATCH_OVERHEAD = 1024

# A restore reads whatever compaction has not removed, and it never cleans the open segment.
_COMPACTION_TUNING = {
    "segment.ms": str(10 * _MINUTE_MS),
    "segment.bytes": str(64 * 1024 * 1024),
    "min.cleanable.dirty.ratio": "0.1",
    # A writer reads back what it did not expect, which must not have been cleaned by then.
    "min.compaction.lag.ms": str(5 * _MINUTE_MS),
    # However little has changed, what was erased is gone within this time.
    "max.compaction.lag.ms": str(60 * _MINUTE_MS),
    "delete.retention.ms": str(10 * _MINUTE_MS),
}


@dataclass(frozen=True)
class ProvisioningConfig:
    """Whether your own topics are created when missing, and the shape of every topic created."""

    enabled: bool = False
    num_partitions: int = 4
    replication_factor: int | None = None
    topic_configs: Mapping[str, str] = field(default_factory=dict)
    create_timeout_ms: int = 30_000

    def __post_init__(self) -> None:
        for name in ("num_partitions", "replication_factor", "create_timeout_ms"):
            if name != "replication_factor" or self.replication_factor is not None:
                check_count(name, getattr(self, name))


class Topics:
    """The topics of one cluster."""

    def __init__(self, transport: Transport, config: ProvisioningConfig | None) -> None:
        self._transport = transport
        self._config = config or ProvisioningConfig()

    @property
    def provisioning(self) -> bool:
        return self._config.enabled

    def spec(self, topic: str, partitions: int | None = None) -> TopicSpec:
        limit = self._transport.max_message_bytes + _BATCH_OVERHEAD
        configs = {"max.message.bytes": str(limit)}
        given = {name: str(value) for name, value in self._config.topic_configs.items()}
        if names.is_compacted(topic):
            configs |= _COMPACTION_TUNING | given | {"cleanup.policy": "compact"}
        else:
            configs |= given
            if names.is_own(topic) or names.is_made_by_reader(topic):
                configs["cleanup.policy"] = "delete"  # A run's messages all have the same key.
        if topic in (names.AGENTS, names.CAPABILITIES):
            # A replica that was killed leaves its last heartbeat behind.
            configs |= {"cleanup.policy": "compact,delete", "retention.ms": str(_DAY_MS)}
        if topic in (names.DEAD_LETTERS, *names.RUN_INDEX):
            configs["retention.ms"] = str(30 * _DAY_MS)
        if names.is_shared(topic) or names.is_made_by_reader(topic):
            partitions = 1
        ours = configs.keys() - given.keys() - {"cleanup.policy"}
        optional = ours & _COMPACTION_TUNING.keys(), ours - _COMPACTION_TUNING.keys()
        size = partitions or self._config.num_partitions
        return TopicSpec(topic, size, self._config.replication_factor, configs, optional)

    async def create(self, topics: Iterable[str]) -> ProvisionReport:
        """Create those that are missing. A node's topics take the size of those it has already."""
        wanted = list(dict.fromkeys(map(check_topic, topics)))
        families = {topic: NodeTopics.containing(topic) for topic in wanted}
        relatives = [topic for family in families.values() if family for topic in family.names]
        found = await self._transport.describe([*wanted, *relatives])
        report = ProvisionReport(existing=[topic for topic in wanted if topic in found])
        missing = [topic for topic in wanted if topic not in found]
        # Inputs go first: a caller may be creating one now, with a size of its own.
        inputs = [t for t in missing if (family := families[t]) is None or t == family.input]
        for group in (inputs, [topic for topic in missing if topic not in inputs]):
            specs = [self.spec(topic, _size(families[topic], found)) for topic in group]
            made = await self._transport.create(specs, self._config.create_timeout_ms)
            found |= await self._appeared([*made.created, *made.existing], 10)
            report.created.extend(made.created)
            report.existing.extend(made.existing)
            report.unauthorized.extend(made.unauthorized)
        return report

    async def require(self, topics: Iterable[str]) -> None:
        """Create those that are missing, or raise an error that names them."""
        if refused := (await self.create(topics)).unauthorized:
            hint = "This user may not create them. Create them with `ck topics`, or grant Create."
            raise MissingTopicsError(refused, hint)

    async def remake(self, topics: Iterable[str]) -> None:
        """Create those of our topics that have vanished, and fix those that came back wrong.

        A broker that creates topics when asked gives a deleted one its own defaults.
        """
        wanted = list(topics)
        await self.require(wanted)
        families = {topic: NodeTopics.containing(topic) for topic in wanted}
        journals = {topic: family.journal for topic, family in families.items() if family}
        found = await self._transport.describe([*wanted, *journals.values()])
        for topic in filter(found.__contains__, wanted):
            size = found.get(journals.get(topic, topic), found[topic]).partitions
            await self._transport.amend(self.spec(topic, size))

    async def expect(self, topics: Sequence[str]) -> None:
        """Make sure of topics that are created only by provisioning, or by the broker itself."""
        if self.provisioning:
            return await self.require(topics)
        found = await self._transport.describe(topics) if topics else {}
        if missing := [topic for topic in topics if topic not in found]:
            await self._transport.auto_create(missing)
            found = await self._appeared(missing, 1)
            if missing := [topic for topic in missing if topic not in found]:
                raise MissingTopicsError(missing)
        return None

    async def _appeared(self, topics: Sequence[str], seconds: int) -> dict[str, TopicInfo]:
        # Brokers learn of a new topic a moment after the controller has made it.
        if not topics:
            return {}
        describe = partial(self._transport.describe, topics)
        return await poll(describe, lambda found: len(found) == len(topics), times=seconds * 10)


def _size(family: NodeTopics | None, found: Mapping[str, TopicInfo]) -> int | None:
    members = family.names if family else ()
    return next((found[topic].partitions for topic in members if topic in found), None)

"""Creates, changes and deletes topics, and looks into consumer groups."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import aiokafka
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.admin import AlterPartitionReassignmentsRequest

from calfkit_client.broker.kafka.cluster import LOOKS, Cluster
from calfkit_client.broker.kafka.commits import is_marked, is_of_another_log
from calfkit_client.broker.kafka.errors import translated
from calfkit_client.broker.kafka.line import Line
from calfkit_client.broker.kafka.protocol import SettingsRequest, TopicLayout
from calfkit_client.broker.transport import GroupInfo, ProvisionReport, TopicPartition, TopicSpec
from calfkit_core.exceptions import (
    CalfkitError,
    ForbiddenTopicError,
    MeshUnavailableError,
    MissingTopicsError,
    TopicConfigError,
)
from calfkit_core.logs import get_logger
from calfkit_core.polling import poll, try_until_it_works

logger = get_logger("kafka")

_REPLICAS = 3
_POLICY = "cleanup.policy"
_SET_ON_THE_TOPIC = 1
_IN_SYNC = "min.insync.replicas"
_UNAUTHORIZED = (errors.TopicAuthorizationFailedError, errors.ClusterAuthorizationFailedError)
_BAD_SETTINGS = (
    errors.InvalidConfigurationError,
    errors.InvalidRequestError,
    errors.PolicyViolationError,
)
# A cluster still lists a broker that has just died, and a new one has no coordinator yet.
_ASK_AGAIN = (
    errors.NodeNotReadyError,
    errors.KafkaConnectionError,
    errors.GroupCoordinatorNotAvailableError,
    errors.GroupLoadInProgressError,
    errors.NotCoordinatorForGroupError,
)


class KafkaAdmin:
    def __init__(self, cluster: Cluster, *, is_minimal: bool) -> None:
        self._cluster = cluster
        self._options = cluster.link.options
        self._is_minimal = is_minimal
        self._line = Line(
            cluster.link,
            lambda: AIOKafkaAdminClient(**cluster.link.with_servers(self._options.admin())),
            AIOKafkaAdminClient.start,
            AIOKafkaAdminClient.close,
        )
        self._warned_of: set[str] = set()

    async def close(self) -> None:
        await self._line.close()

    async def configs(self, topic: str) -> Mapping[str, str] | None:
        entries = await self._config_entries(topic)
        return None if entries is None else {entry[0]: entry[1] for entry in entries}

    async def create(self, topics: Sequence[TopicSpec], timeout_ms: int) -> ProvisionReport:
        report = ProvisionReport()
        asked = {spec.name: spec for spec in topics}
        # A broker that is down is not listed, but still takes a replica. So ask for three first.
        pending = {
            name: _with_replicas(spec, spec.replicas or (1 if self._is_minimal else _REPLICAS))
            for name, spec in asked.items()
        }
        while pending:
            for name, code, *told in await self._create(list(pending.values()), timeout_ms):
                tried, error = pending.pop(name), errors.for_code(code)
                reason = next(filter(None, told), None) or repr(error())
                if error is errors.NoError:
                    report.created.append(name)
                    self._warn_of_left_out(_with_replicas(asked[name], tried.replicas or 1), tried)
                elif error is errors.TopicAlreadyExistsError:
                    report.existing.append(name)
                elif error in _UNAUTHORIZED:
                    report.unauthorized.append(name)
                elif lesser := self._fewer_replicas(asked[name], tried, error, reason) or (
                    _fewer_settings(tried, error, reason)
                ):
                    pending[name] = lesser
                else:
                    raise _refusal("create", name, error, reason)
        await self._until_known(report.created, 1, timeout_ms / 1000)
        return report

    async def amend(self, spec: TopicSpec) -> None:
        if (await self._layout(spec.name)).info.partitions < spec.partitions:
            await self._add_partitions(spec)
        if not spec.configs or (entries := await self._config_entries(spec.name)) is None:
            return
        policy = next((entry[1] for entry in entries if entry[0] == _POLICY), None) or "delete"
        is_wrong = policy != spec.configs.get(_POLICY, policy)
        # A consumer that asks for a deleted topic brings it back so, if the broker lets it.
        is_bare = not any(entry[3] == _SET_ON_THE_TOPIC for entry in entries)
        if is_wrong or (is_bare and not self._is_minimal):
            replicas = await self._replicate(spec)
            try:
                await self._change_settings(_with_replicas(spec, replicas))
            except ForbiddenTopicError as error:
                if is_wrong:
                    raise
                logger.warning("%r has only the broker's default settings. %s", spec.name, error)

    async def auto_create(self, topics: Sequence[str]) -> None:
        await self._ask(lambda admin: admin.describe_topics(list(topics)))

    async def delete(self, topic: str) -> None:
        response = await self._ask(lambda admin: admin.delete_topics([topic]), topic)
        error = errors.for_code(response.topic_error_codes[0][1])
        if error not in (errors.NoError, errors.UnknownTopicOrPartitionError):
            logger.warning("The broker would not delete %r: %s", topic, error.__name__)

    async def groups(self) -> list[str]:
        listed = await self._ask(AIOKafkaAdminClient.list_consumer_groups)
        return sorted({name for name, *_ in listed})

    async def group(self, name: str, partitions: Sequence[TopicPartition] | None) -> GroupInfo:
        wanted = None if partitions is None else [aiokafka.TopicPartition(*p) for p in partitions]

        async def describe(admin: AIOKafkaAdminClient) -> tuple[int, dict[Any, Any]]:
            coordinator = await admin.find_coordinator(name)
            [response] = await admin.describe_consumer_groups([name], coordinator)
            [group] = response.to_object()["groups"]
            if (error := errors.for_code(group["error_code"])).retriable:
                raise error(name)
            found = (
                await admin.list_consumer_group_offsets(name, coordinator, wanted)
                if wanted != []
                else {}
            )
            return len(group["members"]), found

        members, commits = await self._ask(describe)
        marked = {partition.topic for partition, commit in commits.items() if is_marked(commit)}
        with translated(self._options):
            topics = await self._cluster.describe(marked) if marked else {}
        offsets = {
            TopicPartition(*partition): commit.offset
            for partition, commit in commits.items()
            if commit.offset >= 0 and not is_of_another_log(commit, topics.get(partition.topic))
        }
        return GroupInfo(members, offsets)

    async def _ask(
        self, request: Callable[[AIOKafkaAdminClient], Awaitable[Any]], topic: str | None = None
    ) -> Any:
        def may_pass(error: Exception) -> bool:
            return isinstance(error, _ASK_AGAIN) and not self._line.is_closed

        def with_retries(admin: AIOKafkaAdminClient) -> Awaitable[Any]:
            return try_until_it_works(lambda: request(admin), may_pass, times=LOOKS + 1)

        with translated(self._options, topic):
            return await self._line.ask(with_retries)

    async def _layout(self, topic: str) -> TopicLayout:
        with translated(self._options, topic):
            if found := await self._cluster.describe([topic], expected=True):
                return found[topic]
        raise MissingTopicsError([topic])

    async def _config_entries(self, topic: str) -> list[tuple[Any, ...]] | None:
        # Asking for particular keys makes Tansu drop the connection, so ask for all.
        resource = ConfigResource(ConfigResourceType.TOPIC, topic)

        async def look() -> Any:
            [response] = await self._ask(lambda admin: admin.describe_configs([resource]), topic)
            return response.resources[0]

        unheard_of = errors.UnknownTopicOrPartitionError.errno  # A new topic, at some brokers.
        code, *_, entries = await poll(look, lambda seen: seen[0] != unheard_of, times=2 * LOOKS)
        return None if code else entries

    async def _create(self, topics: list[TopicSpec], timeout_ms: int) -> Any:
        new = [NewTopic(t.name, t.partitions, t.replicas, None, dict(t.configs)) for t in topics]
        return (await self._ask(lambda admin: admin.create_topics(new, timeout_ms))).topic_errors

    def _fewer_replicas(
        self, asked: TopicSpec, tried: TopicSpec, error: Any, reason: str
    ) -> TopicSpec | None:
        is_about_replicas = error is errors.InvalidReplicationFactorError or (
            error is errors.PolicyViolationError and "replication" in reason.lower()
        )
        fewer = (tried.replicas or 1) - 1
        if is_about_replicas and not asked.replicas and fewer >= len(self._cluster.brokers):
            return _with_replicas(asked, fewer)
        return None

    async def _replicate(self, spec: TopicSpec) -> int:
        """Give a topic that has one replica more of them, and return how many it has."""
        layout, brokers = await self._layout(spec.name), sorted(self._cluster.brokers)
        wanted = min(spec.replicas or _REPLICAS, len(brokers))
        if layout.info.replicas > 1 or wanted == 1 or not layout.is_whole:
            return layout.info.replicas
        moves: list[Any] = [
            (number, (2 * brokers)[brokers.index(leader) :][:wanted], {})
            for number, leader in layout.leaders.items()
        ]
        timeout_ms = int(1000 * self._options.request_timeout)
        request = AlterPartitionReassignmentsRequest(timeout_ms, [(spec.name, moves, {})], {})
        with translated(self._options, spec.name):
            response = await self._cluster.ask(request)
        answers = [answer for _, answers, _ in response.responses for answer in answers]
        if code := response.error_code or max((answer[1] for answer in answers), default=0):
            logger.warning(
                "%r came back with one replica, and could not be given more (%s). Reassign it, "
                "and turn off the brokers' auto.create.topics.enable.",
                *(spec.name, errors.for_code(code).__name__),
            )
            return 1
        return wanted

    async def _change_settings(self, wanted: TopicSpec) -> None:
        tried: TopicSpec | None = wanted
        while tried:
            with translated(self._options, tried.name):
                response = await self._cluster.ask(SettingsRequest(tried.name, tried.configs))
            [(code, reason, *_)] = response.results
            if (error := errors.for_code(code)) is errors.NoError:
                return self._warn_of_left_out(wanted, tried)
            tried = _fewer_settings(tried, error, reason or "")
        raise _refusal("change the settings of", wanted.name, error, reason)

    async def _add_partitions(self, spec: TopicSpec) -> None:
        async def add(admin: AIOKafkaAdminClient) -> None:
            try:
                await admin.create_partitions({spec.name: NewPartitions(spec.partitions)})
            except errors.InvalidPartitionsError:
                pass  # Another process has just added them.
            except (*_UNAUTHORIZED, *_BAD_SETTINGS, errors.InvalidReplicationFactorError) as error:
                raise _refusal("add partitions to", spec.name, type(error), str(error)) from error

        if self._is_minimal:
            raise TopicConfigError(f"This broker cannot add partitions to {spec.name!r}.")
        await self._ask(add, spec.name)
        await self._until_known([spec.name], spec.partitions, self._options.request_timeout)

    async def _until_known(self, topics: Sequence[str], partitions: int, timeout: float) -> None:
        """The controller answers before the brokers have heard of the change."""
        unknown = set(topics)

        async def are_all_known() -> bool:
            for topic, layout in (await self._cluster.describe(unknown)).items():
                if layout.info.partitions >= partitions:
                    unknown.discard(topic)
            return not unknown

        if unknown:
            with translated(self._options):
                async with asyncio.timeout(timeout):
                    await poll(are_all_known, every=0.02)

    def _warn_of_left_out(self, wanted: TopicSpec, got: TopicSpec) -> None:
        if (left_out := wanted.configs.keys() - got.configs.keys()) - self._warned_of:
            self._warned_of |= left_out
            logger.warning(
                "The cluster refused settings of %r. It and topics like it go without %s.",
                *(got.name, ", ".join(sorted(left_out))),
            )


def _with_replicas(spec: TopicSpec, replicas: int) -> TopicSpec:
    if replicas < _REPLICAS or _IN_SYNC in spec.configs:
        return replace(spec, replicas=replicas)
    optional = [*spec.optional[:1], {_IN_SYNC}, *spec.optional[1:]]
    return TopicSpec(
        spec.name, spec.partitions, replicas, {**spec.configs, _IN_SYNC: "2"}, optional
    )


def _fewer_settings(tried: TopicSpec, error: Any, reason: str) -> TopicSpec | None:
    """Leave out a setting that the refusal names, or if it is not so plain, the least needed."""
    tiers = [left for tier in tried.optional if (left := tried.configs.keys() & set(tier))]
    if error not in _BAD_SETTINGS or not tiers:
        return None
    # A refusal may also list the settings that are allowed, and those must not go first.
    named = [name for name in tried.configs if name in reason]
    is_plain = len(named) == 1 and any(named[0] in tier for tier in tiers)
    left_out = named if is_plain else tiers[0]
    return replace(tried, configs={k: v for k, v in tried.configs.items() if k not in left_out})


def _refusal(action: str, topic: str, error: Any, reason: str | None) -> CalfkitError:
    if error in _UNAUTHORIZED:
        return ForbiddenTopicError([topic], f"This user may not {action} it.")
    kind = MeshUnavailableError if error.retriable else TopicConfigError
    return kind(f"Could not {action} topic {topic!r}: {reason or error.__name__}")

"""A worker's heartbeats in the directory, and its view of everyone else's."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import takewhile

from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.connection import Connection
from calfkit_client.tables.directory import Directory
from calfkit_core.exceptions import CalfkitError, LifecycleConfigError, MissingTopicsError
from calfkit_core.formats import topics
from calfkit_core.formats.rows import Heartbeat, ToolBinding
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.ids import new_id
from calfkit_core.logs import get_logger
from calfkit_worker.config import ControlPlaneConfig
from calfkit_worker.contract.node import Node
from calfkit_worker.health import Harm, Problems, cause_of, names_of
from calfkit_worker.services.outbox import remaking
from calfkit_worker.tasks import Tasks, all_of

logger = get_logger("worker")

_RETRY_PAUSE = 2.0


class Presence:
    """Lists this worker's nodes in the directory, and looks others up there."""

    def __init__(
        self,
        connection: Connection,
        config: ControlPlaneConfig,
        retry: BrokerRetry,
        problems: Problems,
        worker: str,
    ) -> None:
        self._directory = connection.directory
        self._transport = connection.transport
        self._topics = connection.topics
        self._config = config
        self._retry = retry
        self._problems = problems
        self._worker = worker
        self._replica = new_id()
        self._started = self._transport.now()
        self._listings: dict[Node, tuple[str, Sequence[ToolBinding] | None]] = {}
        self._changed = asyncio.Event()
        self._tasks = Tasks(problems.on_death(f"The heartbeat of the worker {worker!r}"))

    def announce(self, node: Node, group: str, tools: Sequence[ToolBinding] | None) -> None:
        self._listings[node] = group, tools
        self._changed.set()

    async def open(self, nodes: Collection[Node]) -> None:
        tables = {self._directory.table_for(kind) for node in nodes for kind in node.discovers()}
        await all_of([table.sync() for table in sorted(tables, key=lambda table: table.topic)])

    async def live(self, kind: str) -> Mapping[str, Heartbeat]:
        await self._retry(self._directory.table_for(kind).sync)
        return self._directory.live(kind)

    async def is_served(self, node: NodeTopics) -> bool:
        table = self._directory.table_for(node.kind)
        await table.sync()
        replicas = self._directory.replicas(table)
        return any(NodeTopics.of(each.kind, each.name) == node for each in replicas)

    def on_topic_lost(self, topic: str) -> None:
        if topic in (topics.AGENTS, topics.CAPABILITIES):
            self._changed.set()

    @asynccontextmanager
    async def appearing(self, groups: Mapping[Node, str]) -> AsyncIterator[None]:
        """List the nodes once the block has started them, unless another group serves one."""
        # A directory of its own, which need not be kept up to date for the worker's whole life.
        directory = Directory(self._transport, timeout=self._config.catchup_timeout)
        try:
            is_readable = await self._refuse_rivals(directory, groups)
            yield
            await self._beat()
            if is_readable:  # Of two that start at once, the one that was listed first stays.
                await self._refuse_rivals(directory, groups)
        finally:
            await directory.close()
        self._tasks.start(self._keep_beating())

    async def vanish(self) -> None:
        await self._tasks.cancel()
        self._listings = {node: (group, None) for node, (group, _) in self._listings.items()}
        with suppress(CalfkitError, TimeoutError):  # Then the heartbeats go stale instead.
            async with asyncio.timeout(2):
                await self._beat()

    async def _refuse_rivals(self, directory: Directory, groups: Mapping[Node, str]) -> bool:
        """Return whether the directory could be read."""
        tables = {node: directory.table_for(node.kind) for node in groups}
        try:
            await all_of([table.sync() for table in dict.fromkeys(tables.values())])
        except MissingTopicsError as error:
            logger.info("Cannot check that no other group serves %s. %s", names_of(groups), error)
            return False
        for node, table in tables.items():
            fresh = directory.replicas(table)
            for key in takewhile(self._key(node).__ne__, table.rows):
                other = table.rows[key]
                is_same_node = NodeTopics.of(other.kind, other.name) == node.topics
                if is_same_node and other.group not in (None, groups[node]) and other in fresh:
                    raise _refusal(groups[node], other)
        return True

    async def _keep_beating(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with self._transport.clock.timeout(
                    self._config.heartbeat_interval, "routine"
                ):
                    await self._changed.wait()
            try:
                await self._retry(self._beat)
            except Exception as error:
                sentence = f"Others cannot discover {names_of(self._listings)}. {cause_of(error)}"
                self._problems.report(self, Harm.NOT_READY, sentence)
                await asyncio.sleep(_RETRY_PAUSE)
                self._changed.set()
            else:
                self._problems.clear(self)

    async def _beat(self) -> None:
        self._changed.clear()
        await all_of([self._write(node) for node in self._listings])

    async def _write(self, node: Node) -> None:
        group, tools = self._listings[node]
        heartbeat = Heartbeat(
            # An older agent would offer such a tool, and could not ask anyone about a call.
            v=2 if any(tool.needs_approval for tool in tools or ()) else 1,
            name=node.name,
            kind=node.kind,
            description=node.definition.description,
            tools=list(tools or ()),
            ticks=node.timetable.rule if node.timetable else None,
            links=node.links() or None,
            worker=self._worker,
            group=group,
            started=self._started,
            last_seen=self._transport.now(),
            stale_after=self._config.stale_after or 3 * self._config.heartbeat_interval,
        )
        table = self._directory.table_for(node.kind)
        row = None if tools is None else heartbeat
        await remaking(self._topics, table.topic, lambda: table.put(self._key(node), row))

    def _key(self, node: Node) -> str:
        return f"{node.kind}/{node.name}/{self._replica}"


def _refusal(group: str, rival: Heartbeat) -> LifecycleConfigError:
    return LifecycleConfigError(
        f"{rival.name!r} is already served by the worker {rival.worker!r} in the consumer group "
        f"{rival.group!r}, so this one, in {group!r}, would answer its runs. For a separate "
        "deployment, such as staging, use Client.connect(namespace=...). To change the group_id, "
        f"stop every replica first: one that was killed counts for {rival.stale_after:g} s more."
    )

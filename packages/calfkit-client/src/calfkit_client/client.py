"""The caller's side of the mesh."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, overload

from calfkit_client.approvals import Approvals, ApprovalTable
from calfkit_client.directory import Directory, Mesh
from calfkit_client.firehose import EventStream
from calfkit_client.gateway import AgentGateway
from calfkit_client.handles import InvocationHandle
from calfkit_client.inbox import Inbox
from calfkit_client.provisioning import ProvisioningConfig, Topics
from calfkit_client.results import OutputT
from calfkit_client.table import Table
from calfkit_client.transport import Transport
from calfkit_client.urls import parse_servers
from calfkit_core import limits, topics
from calfkit_core.parts import adapter_for
from calfkit_core.rows import Cancellation


class Client:
    """Starts, follows and controls runs. Make one with `Client.connect()`, and share it."""

    def __init__(
        self,
        transport: Transport,
        *,
        inbox_topic: str | None = None,
        deps_factory: Callable[[], Mapping[str, Any]] | None = None,
        firehose_buffer_size: int = limits.DEFAULT_FIREHOSE_BUFFER_SIZE,
        provisioning: ProvisioningConfig | None = None,
    ) -> None:
        if inbox_topic is not None:
            limits.check_topic(inbox_topic)
        self._transport = transport
        self._provisioning = provisioning
        self._deps_factory = deps_factory
        self._buffer_size = limits.check_count("firehose_buffer_size", firehose_buffer_size)
        self._topics = Topics(transport, provisioning)
        self._known_topics: set[str] = set()
        self._inbox = Inbox(transport, self._topics, inbox_topic)
        self._directory = Directory(transport)
        self._approvals = ApprovalTable(transport)
        self._cancellations: Table[Cancellation] = Table(
            transport, topics.CANCELLATIONS, Cancellation
        )
        self.mesh: Mesh = Mesh(self._directory)
        self.approvals: Approvals = Approvals(self._approvals, self._cancellations)

    @classmethod
    def connect(
        cls,
        server_urls: str | Iterable[str] | None = None,
        *,
        inbox_topic: str | None = None,
        deps_factory: Callable[[], Mapping[str, Any]] | None = None,
        firehose_buffer_size: int = limits.DEFAULT_FIREHOSE_BUFFER_SIZE,
        provisioning: ProvisioningConfig | None = None,
        enable_idempotence: bool | None = None,
        max_message_bytes: int = limits.DEFAULT_MAX_MESSAGE_BYTES,
        **broker_kwargs: Any,
    ) -> Self:
        """Make a client. It reaches the broker on first use, so errors of connection come then.

        Args:
            server_urls: Brokers, as `host:port`. Default: `CALFKIT_MESH_URL`, then localhost.
            inbox_topic: Where results go. Name one to reach them from another process, or after
                a restart. Default: a topic of this client's own, deleted when it closes.
            deps_factory: Gives deps for every run. A run's own `deps=` override them.
            firehose_buffer_size: How many events each `events()` stream holds.
            provisioning: Whether to create your topics, and the shape of all that are created.
            enable_idempotence: For every producer, a worker's too. Default: aiokafka's.
            max_message_bytes: The largest message that is sent, and that can be read.
            **broker_kwargs: `security=`, `broker_profile=`, and aiokafka's options.
        """
        from calfkit_client.kafka.options import KafkaOptions
        from calfkit_client.kafka.transport import KafkaTransport

        if enable_idempotence is not None:
            broker_kwargs["enable_idempotence"] = enable_idempotence
        limits.check_count("max_message_bytes", max_message_bytes)
        options = KafkaOptions.parse(parse_servers(server_urls), max_message_bytes, broker_kwargs)
        return cls(
            KafkaTransport(options),
            inbox_topic=inbox_topic,
            deps_factory=deps_factory,
            firehose_buffer_size=firehose_buffer_size,
            provisioning=provisioning,
        )

    @overload
    def agent(self, name: str | None = None, *, topic: str | None = None) -> AgentGateway[str]: ...
    @overload
    def agent(
        self, name: str | None = None, *, topic: str | None = None, output_type: type[OutputT]
    ) -> AgentGateway[OutputT]: ...
    def agent(
        self, name: str | None = None, *, topic: str | None = None, output_type: Any = str
    ) -> AgentGateway[Any]:
        """Address an agent by its name, or by a topic that it subscribes to."""
        adapter_for(output_type)  # An unusable type fails here, not after a run.
        if name is not None and topic is None:
            topic = topics.agent_input(limits.check_node_name(name))
        elif topic is None or name is not None:
            raise ValueError("Give client.agent() either a name or topic=, and not both.")
        return AgentGateway(self, name, limits.check_topic(topic), output_type)

    def events(self, *, terminal_only: bool = False) -> EventStream:
        """Watch every run that reports to this client's inbox."""
        return EventStream(self._inbox, self._buffer_size, terminal_only)

    @overload
    async def attach(self, correlation_id: str) -> InvocationHandle[str]: ...
    @overload
    async def attach(
        self, correlation_id: str, output_type: type[OutputT]
    ) -> InvocationHandle[OutputT]: ...
    async def attach(self, correlation_id: str, output_type: Any = str) -> InvocationHandle[Any]:
        """Follow a run from its first step, whichever client on this inbox started it."""
        limits.check_correlation_id(correlation_id)
        await self._inbox.open()
        feed = self._inbox.feed(correlation_id)
        self._inbox.replay(feed, self._inbox.topic)
        return InvocationHandle(self, feed, output_type)

    async def cancel(self, correlation_id: str) -> None:
        """Ask every worker to stop a run. A worker that is down obeys when it comes back."""
        limits.check_correlation_id(correlation_id)
        self._cancellations.check_open()
        await self._transport.start()
        if topics.CANCELLATIONS not in self._known_topics:
            await self._topics.require([topics.CANCELLATIONS])
            self._known_topics.add(topics.CANCELLATIONS)
        await self._cancellations.put(correlation_id, Cancellation(at=self._transport.now()))

    async def aclose(self) -> None:
        """Disconnect. Runs go on; whoever still waits for one gets `ClientClosedError`."""
        await asyncio.gather(
            self._inbox.close(),
            self._directory.close(),
            self._approvals.close(),
            self._cancellations.close(),
        )
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

"""The caller's side of the mesh."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, overload

from calfkit_client.broker.provisioning import ProvisioningConfig
from calfkit_client.broker.transport import Transport
from calfkit_client.broker.urls import parse_servers
from calfkit_client.connection import Connection, Settings
from calfkit_client.control.approvals import Approvals
from calfkit_client.control.completions import complete
from calfkit_client.control.directory import Mesh
from calfkit_client.loops import Connections
from calfkit_client.runs.catalog import Runs
from calfkit_client.runs.event_stream import EventStream
from calfkit_client.runs.gateway import AgentGateway
from calfkit_client.runs.handles import InvocationHandle
from calfkit_client.runs.results import OutputT
from calfkit_core import limits
from calfkit_core.content.parts import adapter_for
from calfkit_core.exceptions import NodeFaultError
from calfkit_core.formats import topics
from calfkit_core.formats.namespace import Namespace


class Client:
    """Starts, follows and controls runs. Make one with `Client.connect()`, and share it."""

    def __init__(
        self,
        transport: Transport,
        *,
        namespace: str | None = None,
        inbox_topic: str | None = None,
        deps_factory: Callable[[], Mapping[str, Any]] | None = None,
        firehose_buffer_size: int = limits.DEFAULT_FIREHOSE_BUFFER_SIZE,
        provisioning: ProvisioningConfig | None = None,
    ) -> None:
        space = Namespace.parse(namespace)
        settings = Settings(
            namespace=space,
            provisioning=provisioning,
            deps_factory=deps_factory,
            named_inbox=None if inbox_topic is None else space.inbox(inbox_topic),
        )
        self._connections = Connections(transport, settings)
        self._buffer_size = limits.check_count("firehose_buffer_size", firehose_buffer_size)
        self.mesh: Mesh = Mesh(self._connections)
        self.approvals: Approvals = Approvals(self._connections)
        self.runs: Runs = Runs(self._connections)

    @classmethod
    def connect(
        cls,
        server_urls: str | Iterable[str] | None = None,
        *,
        namespace: str | None = None,
        inbox_topic: str | None = None,
        deps_factory: Callable[[], Mapping[str, Any]] | None = None,
        firehose_buffer_size: int = limits.DEFAULT_FIREHOSE_BUFFER_SIZE,
        provisioning: ProvisioningConfig | None = None,
        enable_idempotence: bool | None = None,
        max_message_bytes: int | None = None,
        **broker_kwargs: Any,
    ) -> Self:
        """Make a client. It reaches the broker on first use, so errors of connection come then.

        Args:
            server_urls: Brokers, as `host:port`. Default: `CALFKIT_MESH_URL`, then localhost.
            namespace: Keeps this mesh apart from others on the cluster. Default:
                `CALFKIT_NAMESPACE`, then none. `""` is none, whatever the variable says.
            inbox_topic: Where results go. Name one to reach them from another process, or after
                a restart. Default: a topic of this client's own, deleted when it closes.
            deps_factory: Gives deps for every run. A run's own `deps=` override them.
            firehose_buffer_size: How many events each `events()` stream holds.
            provisioning: Whether to create your topics, and the shape of all that are created.
            enable_idempotence: For every producer, a worker's too. Default: aiokafka's.
            max_message_bytes: The largest message that is sent, each as one record. Default:
                up to 64 MiB of text and files, in pieces where one record will not do.
            **broker_kwargs: `security=`, `broker_profile=`, and aiokafka's options.
        """
        from calfkit_client.broker.kafka.options import KafkaOptions
        from calfkit_client.broker.kafka.transport import KafkaTransport

        if enable_idempotence is not None:
            broker_kwargs["enable_idempotence"] = enable_idempotence
        if max_message_bytes is not None:
            limits.check_count("max_message_bytes", max_message_bytes)
        options = KafkaOptions.parse(parse_servers(server_urls), max_message_bytes, broker_kwargs)
        return cls(
            KafkaTransport(options),
            namespace=namespace,
            inbox_topic=inbox_topic,
            deps_factory=deps_factory,
            firehose_buffer_size=firehose_buffer_size,
            provisioning=provisioning,
        )

    @property
    def inbox_topic(self) -> str:
        """The topic that this client's runs report to, as the broker names it."""
        connection = self._connections.latest
        return connection.namespace.topic(connection.inbox.topic)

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
        return AgentGateway(self._connections, name, limits.check_topic(topic), output_type)

    def events(self, *, terminal_only: bool = False) -> EventStream:
        """Watch every run that reports to this client's inbox."""
        return EventStream(self._connections, self._buffer_size, terminal_only)

    @overload
    async def attach(self, correlation_id: str) -> InvocationHandle[str]: ...
    @overload
    async def attach(
        self, correlation_id: str, output_type: type[OutputT]
    ) -> InvocationHandle[OutputT]: ...
    async def attach(self, correlation_id: str, output_type: Any = str) -> InvocationHandle[Any]:
        """Follow a run from its first step, whichever client on this inbox started it."""
        adapter_for(output_type)
        limits.check_correlation_id(correlation_id)
        connection = self._connections.current()
        await connection.open_inbox()
        connection.inbox.catch_up(feed := connection.inbox.feed(correlation_id))
        return InvocationHandle(self._connections, feed, output_type)

    async def cancel(self, correlation_id: str) -> None:
        """Ask every worker to stop a run. A worker that is down obeys when it comes back."""
        await self._connections.current().cancel(limits.check_correlation_id(correlation_id))

    async def complete(
        self, token: str, result: Any = None, *, fault: NodeFaultError | None = None
    ) -> None:
        """Answer a call whose tool raised `CallDeferred`. Return once the broker has the answer.

        Only the first answer counts, and none once the call has timed out or been cancelled.
        Raises `InvalidTokenError` unless `token` is the `ctx.completion_token` of a call.
        """
        await complete(self._connections.current(), token, result, fault)

    async def aclose(self) -> None:
        """Disconnect. Runs go on; whoever still waits for one gets `ClientClosedError`."""
        await self._connections.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


def pattern_of(client: Client) -> Connection:
    """Return a connection whose broker and settings are to be copied, and not used."""
    return client._connections.latest  # noqa: SLF001


def connection_of(client: Client) -> Connection:
    """Return what is behind a client in this event loop, for Calfkit's other packages."""
    return client._connections.current()  # noqa: SLF001


def connections_on(client: Client, inbox: str) -> Connections:
    """Return connections like a client's, whose runs report to another inbox."""
    return client._connections.sibling(inbox)  # noqa: SLF001

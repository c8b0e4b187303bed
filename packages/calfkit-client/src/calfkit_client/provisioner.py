"""Creating topics ahead of time, as a deployment step does."""

from collections.abc import Iterable
from typing import Any, Protocol

from calfkit_client.broker.provisioning import ProvisioningConfig, Topics
from calfkit_client.broker.transport import ProvisionReport
from calfkit_client.client import Client, connection_of
from calfkit_core.exceptions import MissingTopicsError
from calfkit_core.formats import topics as names


class _Node(Protocol):
    __calfkit_node__: Any


def topics_for_nodes(nodes: Iterable[_Node]) -> list[str]:
    """List the topics that a worker with these nodes reads and writes, each once."""
    served = [node.__calfkit_node__ for node in nodes]
    own = [topic for node in served for topic in node.topic_names()]
    bookmarks = [names.BOOKMARKS for node in served if node.public_topics]
    keys = [names.TOKEN_KEYS for node in served if node.may_defer]
    shared = [*names.SHARED, *names.RUN_INDEX, *bookmarks, *keys]
    return list(dict.fromkeys([*own, *shared])) if own else []


class TopicProvisioner:
    """Creates topics through a client. `config` defaults to the client's."""

    def __init__(self, client: Client, config: ProvisioningConfig | None = None) -> None:
        self._transport = connection_of(client).transport
        self._topics = Topics(
            self._transport, config or connection_of(client).settings.provisioning
        )

    async def provision(self, topics: Iterable[str]) -> ProvisionReport:
        """Create the topics that are missing. Those that exist are left as they are."""
        await self._transport.start()
        return await self._topics.create([topics] if isinstance(topics, str) else topics)


async def provision_topics(
    server_urls: str | Iterable[str] | None,
    topics: Iterable[str],
    config: ProvisioningConfig | None = None,
    **broker_kwargs: Any,
) -> ProvisionReport:
    """Connect, create the topics that are missing, and disconnect."""
    async with Client.connect(server_urls, provisioning=config, **broker_kwargs) as client:
        return await TopicProvisioner(client).provision(topics)


class StartupTopicEnsurer:
    """Collects the topics that a program needs, to check them all as it starts."""

    def __init__(self, client: Client, config: ProvisioningConfig | None = None) -> None:
        self._transport = connection_of(client).transport
        self._topics = Topics(
            self._transport, config or connection_of(client).settings.provisioning
        )
        self._declared: list[str] = []

    def declare(self, topics: Iterable[str]) -> None:
        self._declared += [topics] if isinstance(topics, str) else topics

    async def ensure(self) -> None:
        """Create the topics if provisioning is on. Raise `MissingTopicsError` if any is absent."""
        await self._transport.start()
        if self._topics.provisioning:
            await self._topics.require(self._declared)
            return
        found = await self._transport.describe(self._declared)
        if missing := [topic for topic in dict.fromkeys(self._declared) if topic not in found]:
            raise MissingTopicsError(missing)

"""What a server holds open on the mesh, however many callers and streams it has."""

import asyncio
import time

from calfkit_client.client import Client, connections_on
from calfkit_client.connection import Connection
from calfkit_client.control.directory import AgentInfo, Mesh
from calfkit_client.index.history import RunHistory
from calfkit_client.index.search import RunFilter, cursor_after
from calfkit_client.loops import Connections
from calfkit_core.formats.topics import SERVER_INBOX
from calfkit_server.limits import BROKER_PATIENCE
from calfkit_server.service.approvals import ApprovalBoard
from calfkit_server.service.receipts import Receipts
from calfkit_server.service.spool import Spool

_BETWEEN_LOOKS = 0.5


class Hub:
    """All of it is a copy of what the broker has, so another server can take over at any time."""

    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self.connection = connection = connections.current()
        self.spool = Spool(connection)
        self.receipts = Receipts(connection)
        self.approvals = ApprovalBoard(connection, self.spool.ring)
        self._next_look = 0.0

    def take_turn_to_look(self) -> bool:
        """Let few of the streams that hear nothing ask the index why, however many there are."""
        if is_due := (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _BETWEEN_LOOKS
        return is_due

    async def check_broker(self) -> None:
        """Raise soon if the broker is away, before work that may rightly take long."""
        await self.spool.open()

    async def agents(self) -> dict[str, AgentInfo]:
        async with asyncio.timeout(BROKER_PATIENCE):
            return await Mesh(self.connections).get_agents()

    async def is_online(self, agent: str) -> bool:
        return agent in self.connection.directory.live("agent") or agent in await self.agents()

    async def histories(self, run: str) -> list[RunHistory]:
        """Return what the index has of a run, and of each that its result has started."""
        await self.check_broker()
        return await self.connection.index.histories(run)

    async def history(self, run: str, agent: str) -> RunHistory | None:
        found = await self.histories(run)
        return next((each for each in reversed(found) if each.start.agent == agent), None)

    async def find(
        self, wanted: RunFilter, limit: int, cursor: str | None = None, *, called: bool
    ) -> list[RunHistory]:
        """Search the index. With `called`, keep to the runs that `was_called` is true of."""
        await self.check_broker()
        found: list[RunHistory] = []
        while len(found) < limit:
            page = await self.connection.index.find(wanted, limit, cursor)
            found += filter(self.was_called, page) if called else page
            if len(page) < limit:
                break
            cursor = cursor_after(page[-1])
        return found[:limit]

    def was_called(self, run: RunHistory) -> bool:
        """Whether a caller began it. The later runs of a chain have its id, but are not theirs."""
        called = self.connection.namespace.derive_id("run", run.last.correlation_id)
        return run.start.frame_id == called


class Hubs:
    """Opens a hub for each event loop on first use, as a mounted app is told of no start-up."""

    def __init__(self, client: Client) -> None:
        self._connections = connections_on(client, SERVER_INBOX)
        self._hubs: dict[Connection, Hub] = {}

    def current(self) -> Hub:
        connection = self._connections.current()
        if connection not in self._hubs:

            async def forget() -> None:
                del self._hubs[connection]

            self._hubs[connection] = Hub(self._connections)
            connection.close_with(forget)
        return self._hubs[connection]

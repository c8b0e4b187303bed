"""The heartbeats by which nodes are found."""

import asyncio
import difflib

from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import KTableReaderTuning, Transport
from calfkit_core.exceptions import CalfkitError
from calfkit_core.formats import topics
from calfkit_core.formats.rows import Heartbeat


class Directory:
    """The two tables of heartbeats."""

    def __init__(
        self,
        transport: Transport,
        tuning: KTableReaderTuning | None = None,
        timeout: float = 30,
        stale_after: float | None = None,
        namespace: str | None = None,
    ) -> None:
        self.agents: Table[Heartbeat] = Table(transport, topics.AGENTS, Heartbeat, tuning, timeout)
        self.capabilities: Table[Heartbeat] = Table(
            transport, topics.CAPABILITIES, Heartbeat, tuning, timeout
        )
        self._transport = transport
        self._namespace = namespace
        self._stale_after = stale_after

    def table_for(self, kind: str) -> Table[Heartbeat]:
        return self.capabilities if kind in ("tool", "toolbox") else self.agents

    def replicas(self, table: Table[Heartbeat]) -> list[Heartbeat]:
        """Return the replicas whose heartbeats are fresh, oldest process first."""
        now = self._transport.now()
        fresh = (
            heartbeat
            for heartbeat in table.rows.values()
            if now - heartbeat.last_seen <= (self._stale_after or heartbeat.stale_after)
        )
        return sorted(fresh, key=lambda heartbeat: (heartbeat.name, heartbeat.started))

    def live(self, kind: str) -> dict[str, Heartbeat]:
        """Map names to heartbeats. In a rolling upgrade, the newest replica speaks for its node."""
        return {a.name: a for a in self.replicas(self.table_for(kind)) if a.kind == kind}

    async def offline_hint(self, name: str) -> str:
        """Say that no such agent is online, if so. Errors wait for this, so it is quick."""
        try:
            async with asyncio.timeout(2):
                await self.agents.sync()
        except (CalfkitError, TimeoutError):
            return ""
        online = {**self.live("agent"), **self.live("node")}
        if name in online:
            return ""
        by_lowercase = {other.lower(): other for other in online}
        close = difflib.get_close_matches(name.lower(), by_lowercase, 1)
        usual = "Start its worker, or look in its log."
        advice = f"Did you mean {by_lowercase[close[0]]!r}?" if close else usual
        where = f" in the namespace {self._namespace!r}" if self._namespace else ""
        return f"No agent named {name!r} is online{where}. {advice}"

    async def close(self) -> None:
        await asyncio.gather(self.agents.close(), self.capabilities.close())

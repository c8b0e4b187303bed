"""Who is online."""

import asyncio
import difflib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import KTableReaderTuning, Transport
from calfkit_core.exceptions import CalfkitError, MeshUnavailableError, MissingTopicsError
from calfkit_core.formats import topics
from calfkit_core.formats.rows import Heartbeat


@dataclass(frozen=True, slots=True)
class AgentInfo:
    """A live agent."""

    name: str
    description: str | None
    last_seen: datetime


@dataclass(frozen=True, slots=True)
class ToolNodeInfo:
    """A live tool."""

    name: str
    description: str | None
    parameters_schema: dict[str, Any]
    last_seen: datetime


@dataclass(frozen=True, slots=True)
class ToolboxInfo:
    """A live toolbox. Its tools have the names that their own server gives them."""

    name: str
    tools: tuple[ToolNodeInfo, ...]
    last_seen: datetime


class Directory:
    """The two tables of heartbeats."""

    def __init__(
        self,
        transport: Transport,
        tuning: KTableReaderTuning | None = None,
        timeout: float = 30,
        stale_after: float | None = None,
    ) -> None:
        self.agents: Table[Heartbeat] = Table(transport, topics.AGENTS, Heartbeat, tuning, timeout)
        self.capabilities: Table[Heartbeat] = Table(
            transport, topics.CAPABILITIES, Heartbeat, tuning, timeout
        )
        self._transport = transport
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
        return f"No agent named {name!r} is online. {advice}"

    async def close(self) -> None:
        await asyncio.gather(self.agents.close(), self.capabilities.close())


class Mesh:
    """`client.mesh`: what is online now. An unreadable directory raises `MeshUnavailableError`."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    async def get_agents(self) -> dict[str, AgentInfo]:
        await self._sync(self._directory.agents)
        return {
            name: AgentInfo(name, heartbeat.description, _seen(heartbeat))
            for name, heartbeat in self._directory.live("agent").items()
        }

    async def get_tools(self) -> dict[str, ToolNodeInfo | ToolboxInfo]:
        await self._sync(self._directory.capabilities)
        found: dict[str, ToolNodeInfo | ToolboxInfo] = {
            name: ToolboxInfo(name, _tools(heartbeat), _seen(heartbeat))
            for name, heartbeat in self._directory.live("toolbox").items()
        }
        for heartbeat in self._directory.live("tool").values():
            found |= {tool.name: tool for tool in _tools(heartbeat)}
        return found

    async def _sync(self, table: Table[Heartbeat]) -> None:
        try:
            await table.sync()
        except MissingTopicsError as error:
            raise MeshUnavailableError(f"The directory cannot be read. {error}") from error


def _seen(heartbeat: Heartbeat) -> datetime:
    return datetime.fromtimestamp(heartbeat.last_seen, UTC)


def _tools(heartbeat: Heartbeat) -> tuple[ToolNodeInfo, ...]:
    return tuple(
        ToolNodeInfo(t.remote_name or t.name, t.description, t.parameters_schema, _seen(heartbeat))
        for t in heartbeat.tools
    )

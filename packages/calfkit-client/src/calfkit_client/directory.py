"""Who is online."""

import asyncio
import difflib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from calfkit_client.table import Table
from calfkit_client.transport import KTableReaderTuning, Transport
from calfkit_core import topics
from calfkit_core.exceptions import CalfkitError, MeshUnavailableError, MissingTopicsError
from calfkit_core.rows import Advert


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
        self.agents: Table[Advert] = Table(transport, topics.AGENTS, Advert, tuning, timeout)
        self.capabilities: Table[Advert] = Table(
            transport, topics.CAPABILITIES, Advert, tuning, timeout
        )
        self._transport = transport
        self._stale_after = stale_after

    def table_for(self, kind: str) -> Table[Advert]:
        return self.capabilities if kind in ("tool", "toolbox") else self.agents

    def replicas(self, table: Table[Advert]) -> list[Advert]:
        """Return the replicas whose heartbeats are fresh, oldest process first."""
        now = self._transport.now()
        fresh = (
            advert
            for advert in table.rows.values()
            if now - advert.last_seen <= (self._stale_after or advert.stale_after)
        )
        return sorted(fresh, key=lambda advert: (advert.name, advert.started))

    def live(self, kind: str) -> dict[str, Advert]:
        """Map names to adverts. In a rolling upgrade, the newest replica speaks for its node."""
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
            name: AgentInfo(name, advert.description, _seen(advert))
            for name, advert in self._directory.live("agent").items()
        }

    async def get_tools(self) -> dict[str, ToolNodeInfo | ToolboxInfo]:
        await self._sync(self._directory.capabilities)
        found: dict[str, ToolNodeInfo | ToolboxInfo] = {
            name: ToolboxInfo(name, _tools(advert), _seen(advert))
            for name, advert in self._directory.live("toolbox").items()
        }
        for advert in self._directory.live("tool").values():
            found |= {tool.name: tool for tool in _tools(advert)}
        return found

    async def _sync(self, table: Table[Advert]) -> None:
        try:
            await table.sync()
        except MissingTopicsError as error:
            raise MeshUnavailableError(f"The directory cannot be read. {error}") from error


def _seen(advert: Advert) -> datetime:
    return datetime.fromtimestamp(advert.last_seen, UTC)


def _tools(advert: Advert) -> tuple[ToolNodeInfo, ...]:
    return tuple(
        ToolNodeInfo(t.remote_name or t.name, t.description, t.parameters_schema, _seen(advert))
        for t in advert.tools
    )

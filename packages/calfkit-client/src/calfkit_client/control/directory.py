"""Who is online."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from calfkit_client.broker.table import Table
from calfkit_client.loops import Connections
from calfkit_core.exceptions import MeshUnavailableError, MissingTopicsError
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


class Mesh:
    """`client.mesh`: what is online now. An unreadable directory raises `MeshUnavailableError`."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def get_agents(self) -> dict[str, AgentInfo]:
        directory = self._connections.current().directory
        await self._sync(directory.agents)
        return {
            name: AgentInfo(name, heartbeat.description, _seen(heartbeat))
            for name, heartbeat in directory.live("agent").items()
        }

    async def get_tools(self) -> dict[str, ToolNodeInfo | ToolboxInfo]:
        directory = self._connections.current().directory
        await self._sync(directory.capabilities)
        found: dict[str, ToolNodeInfo | ToolboxInfo] = {
            name: ToolboxInfo(name, _tools(heartbeat), _seen(heartbeat))
            for name, heartbeat in directory.live("toolbox").items()
        }
        for heartbeat in directory.live("tool").values():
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

"""Who is calling, and whom they may call."""

from datetime import datetime

from fastapi import APIRouter

from calfkit_client.control.directory import AgentInfo
from calfkit_server.service.views import View
from calfkit_server.web.guard import AccessDep

router = APIRouter(tags=["agents"])


class Login(View):
    id: str
    operator: bool
    namespace: str | None


class Agent(View):
    name: str
    description: str | None
    last_seen: datetime

    @classmethod
    def of(cls, info: AgentInfo) -> "Agent":
        return cls(name=info.name, description=info.description, last_seen=info.last_seen)


class Agents(View):
    agents: list[Agent]


@router.get("/me")
async def get_login(access: AccessDep) -> Login:
    """Who the server takes you for. It does not ask the broker."""
    caller = access.caller
    return Login(id=caller.id, operator=caller.operator, namespace=access.connection.namespace.name)


@router.get("/agents")
async def list_agents(access: AccessDep) -> Agents:
    """The agents that are online, and that you may call."""
    return Agents(agents=list(map(Agent.of, await access.agents())))


@router.get("/agents/{name}")
async def get_agent(access: AccessDep, name: str) -> Agent:
    return Agent.of(await access.agent(name))

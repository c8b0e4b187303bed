"""The nodes of the mesh, and who calls whom."""

from contextlib import suppress
from datetime import datetime

from fastapi import APIRouter
from pydantic import Field

from calfkit_client.survey.edges import Edge, EdgeKind, declared_edges, seen_edges
from calfkit_client.survey.nodes import NodeState, survey_nodes
from calfkit_core.exceptions import ForbiddenTopicError
from calfkit_core.formats.topics import NodeTopics
from calfkit_server.service.views import View
from calfkit_server.web.guard import OperatorDep

router = APIRouter(tags=["operating"])

_HOUR = 3600


class Timetable(View):
    cron: str | None
    timezone: str | None
    every: float | None
    next_tick: datetime | None


class MeshNode(View):
    id: str
    name: str
    kind: str = Field(description="agent, node, tool, toolbox, consumer or schedule.")
    description: str | None
    replicas: int = Field(description="With none, it is called but not served.")
    lag: int | None = Field(description="The records that it has not finished, if that is known.")
    tools: list[str] = Field(description="Those of a toolbox.")
    schedule: Timetable | None


class MeshEdge(View):
    source: str
    target: str
    kind: EdgeKind = Field(description="With `feeds`, one subscribes to what the other publishes.")
    declared: bool
    calls: int = Field(description="About how many the run index has seen in the last hour.")


class MeshView(View):
    namespace: str | None
    nodes: list[MeshNode]
    edges: list[MeshEdge]


@router.get("/mesh")
async def get_mesh(access: OperatorDep) -> MeshView:
    """Every node that is served or called, with its replicas and lag."""
    await access.hub.check_broker()
    connection = access.connection
    found = await survey_nodes(connection)
    declared, seen = declared_edges(found), dict[Edge, int]()
    with suppress(ForbiddenTopicError):
        seen = seen_edges(await connection.index.calls(connection.transport.now() - _HOUR))
    edges = declared.union(seen)
    absent = {end for e in edges for end in (e.source, e.target)} - {node.topics for node in found}
    nodes = map(_node_of, [*found, *map(NodeState, absent)])
    drawn = (
        MeshEdge(
            source=_id_of(edge.source),
            target=_id_of(edge.target),
            kind=edge.kind,
            declared=edge in declared,
            calls=seen.get(edge, 0),
        )
        for edge in edges
    )
    return MeshView(
        namespace=connection.namespace.name,
        nodes=sorted(nodes, key=lambda node: node.id),
        edges=sorted(drawn, key=lambda edge: (edge.source, edge.target, edge.kind)),
    )


def _id_of(node: NodeTopics) -> str:
    return f"{node.kind}/{node.name}"


def _node_of(node: NodeState) -> MeshNode:
    rule = node.newest.ticks if node.newest else None
    tools = node.newest.tools if node.newest and node.kind == "toolbox" else []
    return MeshNode(
        id=_id_of(node.topics),
        name=node.topics.name,
        kind=node.kind,
        description=node.description,
        replicas=node.replicas,
        lag=node.lag,
        tools=[tool.remote_name or tool.name for tool in tools],
        schedule=Timetable(**dict(rule), next_tick=node.next_tick) if rule else None,
    )

"""Who calls whom, as the nodes declare it and as the index has seen it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from calfkit_client.index.glance import SeenCall
from calfkit_client.survey.nodes import NodeState
from calfkit_core.formats.rows import Link
from calfkit_core.formats.topics import NodeTopics

EdgeKind: TypeAlias = Literal["call", "consult", "handoff", "starts", "feeds"]


class Edge(NamedTuple):
    source: NodeTopics
    target: NodeTopics
    kind: EdgeKind


def declared_edges(nodes: Sequence[NodeState]) -> set[Edge]:
    return {
        edge
        for node in nodes
        for link in _links_of(node)
        for edge in _edges_of(node.topics, link, nodes)
    }


def seen_edges(calls: Mapping[SeenCall, int]) -> dict[Edge, int]:
    counts: dict[Edge, int] = {}
    for call, count in calls.items():
        if target := NodeTopics.containing(call.topic):
            source = NodeTopics.of(call.kind, call.node)
            edge = Edge(source, target, _kind_of(source, target, hands_off=call.hands_off))
            counts[edge] = counts.get(edge, 0) + count
    return counts


def _links_of(node: NodeState) -> list[Link]:
    return (node.newest.links if node.newest else None) or []


def _edges_of(source: NodeTopics, link: Link, nodes: Sequence[NodeState]) -> Iterator[Edge]:
    if link.how == "publishes":
        reading = Link(how="subscribes", kind="topic", name=link.name)
        yield from (Edge(source, n.topics, "feeds") for n in nodes if reading in _links_of(n))
    elif link.kind in ("agent", "tool", "toolbox"):
        online = (n.topics for n in nodes if n.replicas and n.kind == link.kind)
        named = [NodeTopics.of(link.kind, link.name)] if link.name else None
        for target in named or (other for other in online if other != source):
            yield Edge(source, target, _kind_of(source, target, hands_off=link.how == "handoff"))


def _kind_of(source: NodeTopics, target: NodeTopics, *, hands_off: bool) -> EdgeKind:
    if hands_off:
        return "handoff"
    if source.kind == "schedule":
        return "starts"
    return "consult" if target.kind == "agent" else "call"

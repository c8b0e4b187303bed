"""What an agent may call: declared once, and resolved for each turn."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from pydantic_ai import Tool
from pydantic_ai.toolsets import AbstractToolset

from calfkit_core.formats.rows import Heartbeat, Link, ToolBinding
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.logs import get_logger
from calfkit_core.permissions import PermissionPolicy
from calfkit_worker.contract.actions import Request
from calfkit_worker.contract.context import StepServices
from calfkit_worker.contract.node import node_of
from calfkit_worker.nodes.agent.offered_tools import (
    HANDOFF_TO_AGENT,
    MESSAGE_AGENT,
    OfferedTool,
    offer_peers,
    offer_tool,
)
from calfkit_worker.nodes.agent.selectors import (
    Handoff,
    Messaging,
    Toolbox,
    Toolboxes,
    Tools,
    refuse_repeats,
    select,
)
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.nodes.tool.function import FunctionTool

logger = get_logger("agent")

ToolChoice: TypeAlias = BaseNodeDef | Tools | Toolboxes


class Toolset:
    """An agent's declarations, which are checked against each other when it is built."""

    def __init__(
        self,
        agent: str,
        tools: Iterable[ToolChoice],
        peers: Iterable[Messaging | Handoff],
        reserved: Iterable[str],
        policy: PermissionPolicy | None,
    ) -> None:
        for name, given in ("tools", tools), ("peers", peers):
            if isinstance(given, str) or not isinstance(given, Iterable):
                raise TypeError(f"Put {name} in a list: {name}=[{given!r:.80}].")
        self.choices = list(tools)
        self.peers = list(peers)
        self.nodes: list[FunctionTool] = []
        self._agent = agent
        self._policy = policy
        self._tools: list[Tools] = []
        self._toolboxes: list[Toolboxes] = []
        self._problems: dict[str, str] = {}
        for choice in self.choices:
            self._declare(choice)
        self._peers = _peers_by_tool(agent, self.peers)
        self._reserved = {*reserved, *self._peers}
        names = [node.name for node in self.nodes] + [n for t in self._tools for n in t.names]
        boxes = [box for handle in self._toolboxes for box in handle.entries]
        refuse_repeats((box.name for box in boxes), "toolbox")
        names += [f"{box.name}__{tool}" for box in boxes for tool in box.include or ()]
        refuse_repeats(names, "tool")
        if taken := self._reserved.intersection(names):
            raise ValueError(f"{agent!r} has a built-in tool named {min(taken)!r}. Rename yours.")
        _refuse_beside_discover(self._tools, len(self.nodes))
        _refuse_beside_discover(self._toolboxes)
        self._fixed = {n.name: offer_tool(n.binding, policy, n.arguments) for n in self.nodes}

    def discovers(self) -> set[str]:
        wanted = {"tool": self._tools, "toolbox": self._toolboxes, "agent": self._peers}
        return {kind for kind, handles in wanted.items() if handles}

    def links(self) -> list[Link]:
        named: list[tuple[str, str, Sequence[str]]] = [
            *(("call", "tool", [node.name]) for node in self.nodes),
            *(("call", "tool", handle.names) for handle in self._tools),
            *(("call", "toolbox", [box.name for box in h.entries]) for h in self._toolboxes),
            *(
                ("consult" if isinstance(handle, Messaging) else "handoff", "agent", handle.names)
                for handle in self.peers
            ),
        ]
        return [
            Link(how=how, kind=kind, name=name or None)
            for how, kind, names in named
            for name in names or [""]  # A handle with no names discovers them.
        ]

    def declares(self, request: Request) -> bool:
        """Whether the agent has the tool of this call, be it online or not."""
        name, tool = request.tool_call and request.tool_call.name, request.tool
        if name == tool:
            named = any(handle.discover or name in handle.names for handle in self._tools)
            return named or name in self._fixed
        return any(handle.discover for handle in self._toolboxes) or any(
            request.topic == NodeTopics.of("toolbox", box.name).input
            and (box.include is None or tool in box.include)
            for handle in self._toolboxes
            for box in handle.entries
        )

    async def resolve(self, services: StepServices) -> dict[str, OfferedTool]:
        offers, missing = dict(self._fixed), list[str]()
        problems: dict[str, str] = {}
        bindings: list[ToolBinding] = []
        if self._tools:
            found = select(self._tools, await services.live("tool"), missing)
            bindings += [binding for heartbeat in found.values() for binding in heartbeat.tools]
        if self._toolboxes:
            bindings += self._toolbox_bindings(await services.live("toolbox"), missing)
        for binding in bindings:
            if binding.name in offers or binding.name in self._reserved:
                problems[binding.name] = "has a name that is taken"
            else:
                offers[binding.name] = offer_tool(binding, self._policy)
        if self._peers:
            live = {n: a for n, a in (await services.live("agent")).items() if n != self._agent}
            for tool, handles in self._peers.items():
                parallel = [h for h in handles if isinstance(h, Messaging) and h.parallel]
                peers = select(handles, live, missing)
                offers[tool] = offer_peers(tool, peers, select(parallel, live, []))
        self._warn_of_new(dict.fromkeys(missing, "is not online") | problems)
        return offers

    def _toolbox_bindings(
        self, live: Mapping[str, Heartbeat], missing: list[str]
    ) -> Iterable[ToolBinding]:
        entries = [box for handle in self._toolboxes for box in handle.entries]
        for name, include in [(b.name, b.include) for b in entries] or [(n, None) for n in live]:
            if name not in live:
                missing.append(name)
                continue
            tools = {binding.remote_name: binding for binding in live[name].tools}
            for tool in tools if include is None else include:
                if tool in tools:
                    yield tools[tool]
                else:
                    missing.append(f"{name}__{tool}")

    def _declare(self, choice: object) -> None:
        match choice:
            case BaseNodeDef() if isinstance(tool := node_of(choice), FunctionTool):
                self.nodes.append(tool)
            case Tools():
                self._tools.append(choice)
            case Toolboxes():
                self._toolboxes.append(choice)
            case BaseNodeDef() if node_of(choice).kind == "toolbox":
                self._toolboxes.append(Toolboxes(choice.node_id))
            case Tool() | AbstractToolset() | list():
                raise TypeError(
                    "tools= takes nodes, which a worker must serve too. Make them with "
                    "agent_tool(tool) or agent_tools(toolset), and unpack a list with *."
                )
            case Toolbox():
                raise TypeError(f"Wrap the entry in its selector: Toolboxes({choice!r}).")
            case _:
                raise TypeError(
                    f"{choice!r:.80} is not a tool. Decorate a function with @agent_tool, name "
                    "a deployed one with Tools(...), and put other agents in peers=."
                )

    def _warn_of_new(self, problems: dict[str, str]) -> None:
        for name, problem in problems.items():
            if self._problems.get(name) != problem:
                logger.warning("%r goes on without %r, which %s.", self._agent, name, problem)
        self._problems = problems


def _peers_by_tool(
    agent: str, peers: Sequence[Messaging | Handoff]
) -> dict[str, list[Messaging | Handoff]]:
    by_tool: dict[str, list[Messaging | Handoff]] = {}
    for handle in peers:
        if not isinstance(handle, Messaging | Handoff):
            raise TypeError(f"peers= takes Messaging(...) and Handoff(...), not {handle!r:.80}.")
        if agent in handle.names:
            raise ValueError(f"{agent!r} cannot be its own peer. Remove it from {handle!r}.")
        tool = MESSAGE_AGENT if isinstance(handle, Messaging) else HANDOFF_TO_AGENT
        by_tool.setdefault(tool, []).append(handle)
    for handles in by_tool.values():
        _refuse_beside_discover(handles)
    return by_tool


def _refuse_beside_discover(handles: Sequence[Any], others: int = 0) -> None:
    if len(handles) + others > 1 and any(handle.discover for handle in handles):
        kind = type(handles[0]).__name__
        raise ValueError(f"{kind}(discover=True) covers all of its kind. Remove the others.")

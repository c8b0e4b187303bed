"""What an agent may call: declared once, and resolved for each turn."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from calfkit_core.logs import get_logger
from calfkit_core.rows import Advert, ToolBinding
from calfkit_worker.nodes.context import Surroundings
from calfkit_worker.nodes.node import BaseNodeDef
from calfkit_worker.nodes.offers import (
    HANDOFF_TO_AGENT,
    MESSAGE_AGENT,
    Offer,
    peer_offer,
    tool_offer,
)
from calfkit_worker.nodes.selectors import (
    Handoff,
    Messaging,
    Toolbox,
    Toolboxes,
    Tools,
    refuse_repeats,
    select,
)
from calfkit_worker.nodes.tool import ToolNodeDef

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
    ) -> None:
        for name, given in ("tools", tools), ("peers", peers):
            if isinstance(given, str) or not isinstance(given, Iterable):
                raise TypeError(f"Put {name} in a list: {name}=[{given!r:.80}].")
        self.choices = list(tools)
        self.peers = list(peers)
        self.nodes: list[ToolNodeDef[..., Any]] = []
        self._agent = agent
        self._tools: list[Tools] = []
        self._toolboxes: list[Toolboxes] = []
        self._problems: dict[str, str] = {}
        for choice in self.choices:
            self._declare(choice)
        self._peers = _peers_by_tool(agent, self.peers)
        self._reserved = {*reserved, *self._peers}
        names = [node.node_id for node in self.nodes] + [n for t in self._tools for n in t.names]
        boxes = [box for handle in self._toolboxes for box in handle.entries]
        refuse_repeats((box.name for box in boxes), "toolbox")
        names += [f"{box.name}__{tool}" for box in boxes for tool in box.include or ()]
        refuse_repeats(names, "tool")
        if taken := self._reserved.intersection(names):
            raise ValueError(f"{agent!r} has a built-in tool named {min(taken)!r}. Rename yours.")
        _refuse_beside_discover(self._tools, len(self.nodes))
        _refuse_beside_discover(self._toolboxes)
        self._fixed = {n.node_id: tool_offer(n._binding, n._validate) for n in self.nodes}

    def discovers(self) -> set[str]:
        wanted = {"tool": self._tools, "toolbox": self._toolboxes, "agent": self._peers}
        return {kind for kind, handles in wanted.items() if handles}

    async def resolve(self, surroundings: Surroundings) -> dict[str, Offer]:
        offers, missing = dict(self._fixed), list[str]()
        problems: dict[str, str] = {}
        bindings: list[ToolBinding] = []
        if self._tools:
            found = select(self._tools, await surroundings.live("tool"), missing)
            bindings += [binding for advert in found.values() for binding in advert.tools]
        if self._toolboxes:
            bindings += self._toolbox_bindings(await surroundings.live("toolbox"), missing)
        for binding in bindings:
            if binding.name in offers or binding.name in self._reserved:
                problems[binding.name] = "has a name that is taken"
            else:
                offers[binding.name] = tool_offer(binding)
        if self._peers:
            live = {n: a for n, a in (await surroundings.live("agent")).items() if n != self._agent}
            for tool, handles in self._peers.items():
                offers[tool] = peer_offer(tool, select(handles, live, missing))
        self._warn_of_new(dict.fromkeys(missing, "is not online") | problems)
        return offers

    def _toolbox_bindings(
        self, live: Mapping[str, Advert], missing: list[str]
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
            case ToolNodeDef():
                self.nodes.append(choice)
            case Tools():
                self._tools.append(choice)
            case Toolboxes():
                self._toolboxes.append(choice)
            case BaseNodeDef(_kind="toolbox"):
                self._toolboxes.append(Toolboxes(choice.node_id))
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

"""Puts a run back together from the records in its inbox."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from calfkit_core.content.parts import text_of
from calfkit_core.events import GateEvent, PermissionRequest, TurnEnd, Usage
from calfkit_core.formats.run_events import (
    DISCARDED,
    AgentMessageEvent,
    HandoffEvent,
    ProgressEvent,
    StepEvent,
    ToolCallEvent,
    ToolResultEvent,
)


@dataclass(eq=False)
class Branch:
    """An agent's part in a run, or one of its steps. Times are seconds since the run began."""

    kind: Literal["agent", "turn", "message", "call", "handoff", "approval", "gate"]
    name: str
    at: float
    seconds: float | None = None
    args: Any = None
    text: str | None = None
    outcome: str | None = None
    usage: Usage | None = None
    steps: "list[Branch]" = field(default_factory=list)


@dataclass
class _Frame:
    agent: Branch
    depth: int
    calls: dict[str, Branch] = field(default_factory=dict)


def build_tree(events: Iterable[tuple[float, StepEvent]]) -> list[Branch]:
    """Return the agents that held the run in turn. Any event may be missing, or come twice."""
    frames: dict[str, _Frame] = {}
    for at, event in events:
        if event.frame_id not in frames:
            frames[event.frame_id] = _Frame(Branch("agent", event.emitter, at), event.depth)
        _add(frames[event.frame_id], at, event)
    roots: list[Branch] = []
    homes: dict[Branch, list[Branch]] = {}
    # Events do not name their frame's caller, so it is matched by depth, name and order.
    offers = [(frame, step) for frame in frames.values() for step in frame.agent.steps]
    offers = sorted((o for o in offers if _peer_of(o[1])), key=lambda offer: offer[1].at)
    for frame in frames.values():
        home = roots
        if found := next((offer for offer in offers if _leads_to(*offer, frame)), None):
            offers.remove(found)
            caller, step = found
            frame.agent.at = min(step.at, frame.agent.at)
            home = step.steps if step.kind == "call" else homes.get(caller.agent, roots)
        homes[frame.agent] = home
        home.append(frame.agent)
    return roots


def _add(frame: _Frame, at: float, event: StepEvent) -> None:
    steps = frame.agent.steps
    match event:
        case AgentMessageEvent():
            steps.append(Branch("message", event.emitter, at, text=text_of(event.parts)))
        case ToolCallEvent() | ToolResultEvent():
            if (call := frame.calls.get(event.tool_call_id)) is None:
                call = frame.calls[event.tool_call_id] = Branch("call", event.name, at)
                steps.append(call)
            if isinstance(event, ToolCallEvent):
                call.args = event.args
            else:
                call.seconds, call.outcome = max(at - call.at, 0), event.outcome
                call.text = text_of(event.parts)
        case HandoffEvent():
            steps.append(Branch("handoff", event.target, at, text=event.reason))
        case ProgressEvent(event=TurnEnd() as end) if end.stop_reason != DISCARDED:
            steps.append(Branch("turn", str(event.turn), at, usage=end.usage))
        case ProgressEvent(event=PermissionRequest() as request):
            steps.append(Branch("approval", request.tool, at))
        case ProgressEvent(event=GateEvent() as gate) if gate.phase != "started":
            reasons = " ".join(gate.reasons)
            steps.append(Branch("gate", gate.gate, at, outcome=gate.phase, text=reasons))


def _peer_of(step: Branch) -> object:
    if step.kind == "call" and step.name == "message_agent" and step.outcome != "denied":
        return step.args.get("name") if isinstance(step.args, dict) else None
    return step.name if step.kind == "handoff" else None


def _leads_to(caller: _Frame, step: Branch, frame: _Frame) -> bool:
    depth = caller.depth + (step.kind == "call")
    # A peer that answered at once sent no events, and its call must not claim a later one's.
    over = step.seconds is not None and step.at + step.seconds + 0.05 < frame.agent.at
    matches = _peer_of(step) == frame.agent.name and depth == frame.depth
    return caller is not frame and matches and not over

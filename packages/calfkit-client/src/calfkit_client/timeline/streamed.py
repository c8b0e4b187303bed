"""Puts a run together from the events in its inbox, which the index knows nothing of."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from calfkit_client.connection import Connection
from calfkit_client.inbox.feed import Arrival
from calfkit_client.timeline.tree import Branch, Trace
from calfkit_core.content.parts import text_of
from calfkit_core.events import GateEvent, PermissionRequest, TurnEnd
from calfkit_core.formats.run_events import (
    DISCARDED,
    AgentMessageEvent,
    HandoffEvent,
    ProgressEvent,
    StepEvent,
    ToolCallEvent,
    ToolResultEvent,
)
from calfkit_core.formats.wire import EventMessage, ReplyMessage


@dataclass
class _Frame:
    agent: Branch
    depth: int
    calls: dict[str, Branch] = field(default_factory=dict)


async def read_trace(connection: Connection, run_id: str, inbox: str) -> Trace | None:
    """Make do with the inbox, for a run whose workers may not write the index."""
    records = await connection.inbox.stored(inbox, run_id)
    messages = [(r.timestamp / 1000, a.message) for r in records if (a := Arrival.of(r))]
    if not messages:
        return None
    started = _start_of(run_id, min(at for at, _ in messages))
    agents = _tree_of((at - started, m.event) for at, m in messages if isinstance(m, EventMessage))
    replies = ((at - started, m) for at, m in messages if isinstance(m, ReplyMessage))
    seconds, reply = next(replies, (None, None))
    last = reply and reply.emitter_node_id
    if last and not (agents and agents[-1].name == last):  # It answered with no step before.
        at = (agents[-1].steps or agents)[-1].at if agents else 0
        agents.append(Branch("agent", last, at))
    if agents:
        agents[0].at = 0
    return Trace(
        correlation_id=run_id,
        status="running" if not reply else "failed" if reply.report else "completed",
        started=started,
        seconds=seconds,
        agents=agents,
        spent=reply.spent if reply else None,
        output=text_of(reply.parts) if reply and not reply.report else None,
        fault=reply.report if reply else None,
    )


def steps_of(events: Iterable[tuple[float, StepEvent]]) -> list[Branch]:
    """Give the steps that one frame's events tell of."""
    return [step for agent in _tree_of(events) for step in agent.steps]


def _start_of(run_id: str, first_record: float) -> float:
    """The inbox does not hold the call, but an id that Calfkit made has its time."""
    with suppress(ValueError):
        if (made := uuid.UUID(run_id)).version == 7:
            return min((made.int >> 80) / 1000, first_record)
    return first_record


def _tree_of(events: Iterable[tuple[float, StepEvent]]) -> list[Branch]:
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

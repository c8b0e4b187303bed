"""`ck trace`: a run, drawn from its inbox."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from calfkit_cli.operate.run_tree import Branch, build_tree
from calfkit_cli.output.problems import Problem, checking_input
from calfkit_cli.output.steps import (
    OUTCOME_STYLES,
    PREVIEW_CHARS,
    call_text,
    fault_lines,
    usage_text,
)
from calfkit_cli.output.terminal import say, show_json
from calfkit_cli.output.text import counted, one_line
from calfkit_cli.settings.connection import INBOX, on_mesh
from calfkit_cli.settings.destination import Destination
from calfkit_client.client import Client, connection_of
from calfkit_client.inbox.feed import Arrival
from calfkit_core.content.parts import text_of
from calfkit_core.exceptions import ForbiddenTopicError, MissingTopicsError
from calfkit_core.formats.wire import EventMessage, ReplyMessage, WireMessage
from calfkit_core.limits import check_correlation_id, check_topic


@dataclass(frozen=True)
class _Run:
    id: str
    started: float
    agents: list[Branch]
    reply: ReplyMessage | None
    seconds: float | None

    @property
    def outcome(self) -> str:
        return "unfinished" if not self.reply else "failed" if self.reply.report else "completed"


def trace(run_id: str, inbox: str | None, destination: Destination, as_json: bool) -> None:
    with checking_input():
        run_id, topic = check_correlation_id(run_id.strip()), check_topic((inbox or INBOX).strip())
    messages = on_mesh(destination, lambda client: _read(client, topic, run_id))
    if not messages:
        raise Problem(
            f"{topic!r} holds no step of run {run_id!r}. Check the id, and give its client's "
            "inbox_topic with --inbox. A run shows once its agent has taken a step."
        )
    run = _assemble(run_id, messages)
    if as_json:
        show_json(_as_json(run))
    else:
        _draw(run)


async def _read(client: Client, inbox: str, run_id: str) -> list[tuple[float, WireMessage]]:
    connection = connection_of(client)
    with checking_input():
        topic = connection.namespace.inbox(inbox)
    try:
        records = await connection.inbox.stored(topic, run_id)
    except ForbiddenTopicError:
        raise
    except MissingTopicsError:
        return []
    return [(r.timestamp / 1000, arrival.message) for r in records if (arrival := Arrival.of(r))]


def _assemble(run_id: str, messages: list[tuple[float, WireMessage]]) -> _Run:
    started = _start_of(run_id, min(at for at, _ in messages))
    agents = build_tree(
        (at - started, m.event) for at, m in messages if isinstance(m, EventMessage)
    )
    replies = ((at - started, m) for at, m in messages if isinstance(m, ReplyMessage))
    seconds, reply = next(replies, (None, None))
    last = reply and reply.emitter_node_id
    if last and not (agents and agents[-1].name == last):  # It answered with no step before.
        at = (agents[-1].steps or agents)[-1].at if agents else 0
        agents.append(Branch("agent", last, at))
    if agents:
        agents[0].at = 0
    return _Run(run_id, started, agents, reply, seconds)


def _start_of(run_id: str, first_record: float) -> float:
    """The inbox does not hold the call, but an id that Calfkit made has its time."""
    with suppress(ValueError):
        if (made := uuid.UUID(run_id)).version == 7:
            return min((made.int >> 80) / 1000, first_record)
    return first_record


def _as_json(run: _Run) -> dict[str, Any]:
    reply = run.reply
    return {
        "correlation_id": run.id,
        "outcome": run.outcome,
        "started": datetime.fromtimestamp(run.started, UTC).isoformat(timespec="milliseconds"),
        "seconds": run.seconds,
        "usage": asdict(reply.spent.usage) if reply and reply.spent else None,
        "output": text_of(reply.parts) if reply and not reply.report else None,
        "fault": reply.report.model_dump(mode="json") if reply and reply.report else None,
        "steps": list(map(asdict, run.agents)),
    }


def _draw(run: _Run) -> None:
    reply = run.reply
    facts = [f"{run.outcome} in {run.seconds:.2f} s" if reply else "not finished"]
    if reply and reply.spent:
        facts += [counted(reply.spent.turns, "model turn"), usage_text(reply.spent.usage)]
    say((f"Run {run.id}", "bold"), ": " + ", ".join(filter(None, facts)))
    for branch, guide in _walk(run.agents, ""):
        say((f"{branch.at:8.2f} s  {guide}", "dim"), *_label(branch))
    if reply and reply.report:
        say(("Fault: " + "\n".join(fault_lines(reply.report)), "red"))
    elif reply:
        say(("Output: ", "bold"), text_of(reply.parts))


def _walk(branches: Sequence[Branch], indent: str) -> Iterator[tuple[Branch, str]]:
    for branch in branches:
        is_last = branch is branches[-1]
        yield branch, indent + ("└─ " if is_last else "├─ ")
        yield from _walk(branch.steps, indent + ("   " if is_last else "│  "))


def _label(branch: Branch) -> list[str | tuple[str, str]]:
    name, text = one_line(branch.name), one_line(branch.text or "", PREVIEW_CHARS)
    match branch.kind:
        case "agent":
            return [(name, "bold")]
        case "turn":
            usage = branch.usage and usage_text(branch.usage)
            return [(f"model turn {name}" + (f": {usage}" if usage else ""), "dim")]
        case "message":
            return [f"says: {text}"]
        case "handoff":
            return [(f"hands off to {name}: {text}", "magenta")]
        case "approval":
            return [(f"asks permission for {name}", "yellow")]
        case "gate":
            return [(f"gate {name} {branch.outcome}. {text}".rstrip(), "yellow")]
    call = (call_text(name, branch.args), "cyan")
    if branch.outcome is None:
        return [call, (" no result", "yellow")]
    verb = "returned" if branch.outcome == "success" else branch.outcome
    return [call, (f" {verb} in {branch.seconds:.2f} s: {text}", OUTCOME_STYLES[branch.outcome])]

"""`ck trace`: finds a run, and draws it as a tree."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, TypeAlias

from calfkit_cli.output.problems import Problem, checking_input
from calfkit_cli.output.steps import (
    OUTCOME_STYLES,
    PREVIEW_CHARS,
    call_text,
    fault_lines,
    usage_text,
)
from calfkit_cli.output.terminal import note, say, show_json
from calfkit_cli.output.text import counted, one_line
from calfkit_cli.settings.connection import INBOX, on_mesh
from calfkit_cli.settings.destination import Destination
from calfkit_client.client import Client, connection_of
from calfkit_client.timeline.streamed import read_trace
from calfkit_client.timeline.tree import Branch, Trace
from calfkit_client.timeline.words import read_traces
from calfkit_core.exceptions import ForbiddenTopicError, MissingTopicsError
from calfkit_core.limits import check_correlation_id, check_topic

_Label: TypeAlias = list[str | tuple[str, str]]

_OUTCOMES = {"completed": "completed", "failed": "failed", "cancelled": "failed"}


def trace(run_id: str, inbox: str | None, destination: Destination, as_json: bool) -> None:
    with checking_input():
        run_id, topic = check_correlation_id(run_id.strip()), check_topic((inbox or INBOX).strip())
    first, *chained = traces = on_mesh(destination, lambda client: _find(client, run_id, topic))
    if as_json:
        return show_json(_as_json(first) | {"chained": list(map(_as_json, chained))})
    for each in traces:
        _draw(each)
    if any(each.can_resume for each in traces):
        note(f"Go on from the failed step with: {destination.command('runs', 'resume', run_id)}")
    return None


async def _find(client: Client, run_id: str, inbox: str) -> list[Trace]:
    connection = connection_of(client)
    with checking_input():
        topic = connection.namespace.inbox(inbox)
    why = f"The run index has nothing of run {run_id!r}. A run shows once its agent has begun it."
    try:
        traces, is_erased, unread = await read_traces(connection, run_id)
        if is_erased:
            note("Its conversation has been erased, so no text is shown.")
        if named := ", ".join(unread):
            note(f"Some text is left out, since these are gone or may not be read: {named}")
        if traces:
            return traces
    except ForbiddenTopicError as error:
        why = f"This user may not read {connection.namespace.topic(error.topics[0])!r}."
    with suppress(MissingTopicsError):
        if streamed := await read_trace(connection, run_id, topic):
            return [streamed]
    raise Problem(
        f"{why} Check the id. If its workers do not write the index, give its client's "
        "inbox_topic with --inbox."
    )


def _as_json(run: Trace) -> dict[str, Any]:
    return {
        "correlation_id": run.correlation_id,
        "outcome": _OUTCOMES.get(run.status, "unfinished"),
        "status": run.status,
        "waiting_for": run.waiting_for,
        "started": datetime.fromtimestamp(run.started, UTC).isoformat(timespec="milliseconds"),
        "seconds": run.seconds,
        "usage": asdict(run.spent.usage) if run.spent else None,
        "prompt": run.prompt,
        "output": run.output,
        "fault": run.fault.model_dump(mode="json") if run.fault else None,
        "steps": list(map(_step_as_json, run.agents)),
    }


def _step_as_json(step: Branch) -> dict[str, Any]:
    return {name: value for name, value in vars(step).items() if name != "source"} | {
        "usage": asdict(step.usage) if step.usage else None,
        "steps": list(map(_step_as_json, step.steps)),
    }


def _draw(run: Trace) -> None:
    facts = ["not finished" if run.seconds is None else f"{run.status} in {run.seconds:.2f} s"]
    if run.spent:
        facts += [counted(run.spent.turns, "model turn"), usage_text(run.spent.usage)]
    say((f"Run {run.correlation_id}", "bold"), ": " + ", ".join(filter(None, facts)))
    if run.prompt is not None:
        say(("Prompt: ", "bold"), run.prompt)
    for branch, guide in _walk(run.agents, ""):
        say((f"{branch.at:8.2f} s  {guide}", "dim"), *_label(branch))
    if run.fault:
        say(("Fault: " + "\n".join(fault_lines(run.fault)), "red"))
    elif run.output is not None:
        say(("Output: ", "bold"), run.output)
    elif run.waiting_for:
        say(("Waiting for: ", "bold"), one_line(", ".join(run.waiting_for)))


def _walk(branches: Sequence[Branch], indent: str) -> Iterator[tuple[Branch, str]]:
    for branch in branches:
        is_last = branch is branches[-1]
        yield branch, indent + ("└─ " if is_last else "├─ ")
        yield from _walk(branch.steps, indent + ("   " if is_last else "│  "))


def _label(branch: Branch) -> _Label:
    name, text = one_line(branch.name), one_line(branch.text or "", PREVIEW_CHARS)
    match branch.kind:
        case "agent":
            return [(name, "bold")]
        case "turn":
            return [(f"model turn {name}{_facts(branch)}", "dim")]
        case "step":
            return [("step" + (_facts(branch) or ": under way"), "dim")]
        case "retry":
            what = f"attempt {branch.attempts} failed" if branch.attempts else "held back"
            return [(f"{what}, waits {branch.args['delay']:.1f} s: {text}", "yellow")]
        case "queue":
            return [(f"waits for its turn at {name}", "yellow")]
        case "sleep":
            return [(f"sleeps for {branch.seconds:,.1f} s", "yellow")]
        case "defer":
            return [("waits for an outside answer", "yellow")]
        case "fault":
            return [(_joined(f"failed with {name}", text), "red")]
        case "resume":
            return [("resumed", "magenta")]
        case "message":
            return [f"says: {text}"]
        case "handoff":
            return [(_joined(f"hands off to {name}", text), "magenta")]
        case "approval":
            return [(_joined(f"asks permission for {name}", _verdict(branch) or text), "yellow")]
        case "gate":
            return [(f"gate {name} {branch.outcome}. {text}".rstrip(), "yellow")]
    return _call_label(branch, name, text)


def _verdict(approval: Branch) -> str | None:
    if approval.outcome is None:
        return None
    by = f" by {one_line(approval.by)}" if approval.by else ""
    at = f", at {approval.decided_at[:19].replace('T', ' ')} UTC" if approval.decided_at else ""
    edit = "" if approval.args is None else f", as {call_text(approval.name, approval.args, None)}"
    return f"{approval.outcome}{by} after {approval.seconds:.2f} s{at}{edit}"


def _call_label(branch: Branch, name: str, text: str) -> _Label:
    call = (call_text(name, "…" if branch.args is None else branch.args), "cyan")
    if branch.outcome is None:
        return [call, (" no result", "yellow")]
    verb = "returned" if branch.outcome == "success" else branch.outcome
    attempt = f", on attempt {branch.attempts}" if branch.attempts > 1 else ""
    outcome = _joined(f" {verb} in {branch.seconds:.2f} s{attempt}", text)
    return [call, (outcome, OUTCOME_STYLES[branch.outcome])]


def _facts(step: Branch) -> str:
    facts = [
        step.outcome,
        None if step.seconds is None else f"{step.seconds:.2f} s",
        f"attempt {step.attempts}" if step.attempts > 1 else None,
        usage_text(step.usage) if step.usage else None,
    ]
    return _joined("", ", ".join(filter(None, facts)))


def _joined(head: str, rest: str) -> str:
    return f"{head}: {rest}" if rest else head

"""What an entry tells the run index. Like its other outputs, a replay gives the same."""

from typing import Any

from calfkit_core.budget import Spend, spent_since
from calfkit_core.content.parts import TextPart, is_retry, text_of
from calfkit_core.content.typed.withholding import public_parts
from calfkit_core.events import Allow
from calfkit_core.faults import ErrorReport, FaultTypes, stripped
from calfkit_core.formats.run_rows import (
    Callee,
    CallOutcome,
    Decided,
    End,
    Excerpt,
    Pause,
    RunRow,
    Successor,
    Timing,
)
from calfkit_core.formats.topics import RUN_STEPS, RUNS, is_made_by_reader
from calfkit_core.formats.wire import (
    LAST_MOMENT,
    CallMessage,
    Decision,
    ReplyMessage,
    RunStart,
    SignalMessage,
)
from calfkit_core.limits import MAX_EXCERPT_CHARS, MAX_INDEXED_ERROR_CHARS, MAX_STEPS_PER_FRAME
from calfkit_core.redaction import redact
from calfkit_core.values import json_text
from calfkit_worker.contract.actions import Answer
from calfkit_worker.contract.node import Node
from calfkit_worker.engine.entries import Entry, Stamp
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.states import Input, Status

BEFORE_ANY_STEP = -1
AFTER_EVERY_STEP = 2 * MAX_STEPS_PER_FRAME


def stamp_of(frame: Frame, message: Input | None, timing: Timing, spent: Spend | None) -> Stamp:
    """Note what an entry does not otherwise say, before it is applied. `spent` is the entry's."""
    heard: dict[str, CallOutcome] = {}
    decided = None
    if isinstance(message, ReplyMessage) and frame.is_answered_by(message):
        is_failed = message.report or is_retry(message.parts)
        heard[message.call_id or ""] = "failed" if is_failed else "success"
    elif isinstance(message, SignalMessage):
        heard = dict.fromkeys(frame.expired(message.at), "failed")
        parked = frame.decided_by(message)
        if parked and message.decision:
            decided = _decided(message.approval_id or "", message.decision)
            heard |= {} if decided.allowed else {parked: "denied"}
    own_spend = spent and not frame.has_ended and spent_since(_spent_before(frame, message), spent)
    return Stamp(timing=timing, heard=heard or None, decided=decided, own_spend=own_spend or None)


def row_of(node: Node, partition: int, frame: Frame, entry: Entry, now: float) -> RunRow | None:
    """`entry` must be the last that was applied. `now` stands in for a stamp that it lacks."""
    stamp = entry.stamp or Stamp(timing=Timing(arrived=now, began=now, ended=now))
    end, retry, call = entry.end, entry.retry, frame.call
    # The caller's rows say all that there is to say of a tool that simply answers.
    is_plain = node.is_leaf and end and not (entry.step or stamp.timing.attempts or call.is_root)
    if node.only_observes or call.action or is_plain or (frame.end and not end):
        return None
    # A resume counts the answers that came after the frame had failed.
    answers = frame.answers if entry.call else entry.answers or {}
    heard = {call_id: _outcome_of(answer) for call_id, answer in answers.items()}
    callees = {
        call_id: Callee(
            name=r.tool_call.name if r.tool_call and r.topic else None,
            topic=r.topic,
            takes_over=r.hands_over,
        )
        for call_id, r in (entry.batch or {}).items()
    }
    pause = (
        Pause(attempt=retry.attempt, due=retry.due, reason=_brief(retry.reason)) if retry else None
    )
    return RunRow(
        **_whose(node, partition, call, stamp.timing),
        step=entry.step,
        spent=frame.spent if frame.spent.turns else None,
        own_spend=stamp.own_spend,
        heard=heard | (stamp.heard or {}) or None,
        batch=None if entry.batch is None else callees,
        sent=list(entry.sent) if entry.sent else None,
        parked={i: parked.request.id for i, parked in (entry.parked or {}).items()} or None,
        deferred=list(entry.deferred) if entry.deferred else None,
        decided=stamp.decided,
        queued=entry.queued,
        pause=pause,
        sleeps_until=entry.sleep.until if entry.sleep else None,
        handoff=end.handoff if end else None,
        successor=_successor(node, frame, entry),
        end=_end_of(end.report, end.kept_until) if end and not end.handoff else None,
    )


def row_under_way(
    node: Node, partition: int, frame: Frame, message: Input | None, timing: Timing
) -> RunRow:
    """Tell of a step that has yet to decide."""
    spent = _spent_before(frame, message)
    return RunRow(
        **_whose(node, partition, frame.call, timing),
        step=frame.steps,
        spent=spent if spent.turns else None,
        heard=stamp_of(frame, message, timing, None).heard,
    )


def row_of_refusal(
    node: Node, partition: int, call: CallMessage, report: ErrorReport, step: int, now: float
) -> RunRow:
    """Tell of a run whose fault is in no entry, since it comes before them all or after."""
    timing = Timing(arrived=now, began=now, ended=now)
    whose = _whose(node, partition, call, timing)
    return RunRow(**whose, step=step, spent=call.spent, end=_end_of(report, None))


def topic_of(row: RunRow, entry: Entry) -> str:
    """Ends go with the starts that take one back, so that a list of ends needs no other topic."""
    takes_back = entry.call and (entry.call.attempt or entry.call.replay_of)
    return RUNS if row.start and (row.end or takes_back) else RUN_STEPS


def excerpt_of(frame: Frame, entry: Entry) -> Excerpt | None:
    call, end, batch = frame.call, entry.end, entry.batch or {}
    unsent = [call_id for call_id in batch if call_id not in (entry.sent or ())]
    fields: dict[str, Any] = {
        "held": {i: request for i in unsent if (request := batch[i].tool_call)} or None,
        "refusals": {i: frame.answers[i].parts or [] for i in unsent if i in frame.answers} or None,
    }
    if call.is_root and entry.call and call.inbox is None:
        fields["prompt"] = call.body
    if call.is_root and end and (call.inbox is None or is_made_by_reader(call.inbox)):
        fields |= {"answer": end.parts and public_parts(end.parts), "fault": end.report}
    if all(value is None for value in fields.values()):
        return None
    run = call.correlation_id
    return Excerpt(correlation_id=run, of_frame=call.frame_id, step=entry.step, **fields)


def abridged(excerpt: Excerpt) -> Excerpt:
    """A large answer is not written twice for the sake of a trace."""
    changes: dict[str, Any] = {"held": None, "refusals": None}
    if excerpt.prompt is not None:
        changes["prompt"] = _cut(json_text(excerpt.prompt), MAX_EXCERPT_CHARS)
    if excerpt.answer is not None:
        changes["answer"] = [TextPart(_cut(text_of(excerpt.answer), MAX_EXCERPT_CHARS))]
    if excerpt.fault:
        changes["fault"] = stripped(excerpt.fault)
    return excerpt.model_copy(update=changes)


def start_of(
    node: Node, call: CallMessage, at: float, *, is_again: bool = False
) -> RunStart | None:
    """A replay keeps its run's place in the index, and outranks it by being later."""
    if not call.is_root:
        return None
    at = min(max(at, 0), LAST_MOMENT)  # Another program's record may have any timestamp.
    if call.start is None:
        return RunStart(
            agent=node.name, frame_id=call.idempotency_key, at=at, conversation=call.turn_of
        )
    return call.start.model_copy(update={"at": at}) if is_again else call.start


def _successor(node: Node, frame: Frame, entry: Entry) -> Successor | None:
    if not (entry.end and entry.end.handoff):
        return None
    return Successor(
        frame_id=frame.callee_id(node.topics.input, entry.step, "handoff"),
        partition=entry.end.partition,
        start_id=frame.call.start_id,
        reply_to=frame.call.reply_to,
    )


def _decided(approval_id: str, decision: Decision) -> Decided:
    return Decided(
        approval_id=approval_id,
        allowed=isinstance(decision.verdict, Allow),
        by=decision.by,
        at=decision.at,
        edited=decision.args is not None or None,
    )


def _whose(node: Node, partition: int, call: CallMessage, timing: Timing) -> dict[str, Any]:
    return {
        "correlation_id": call.correlation_id,
        "start": start_of(node, call, timing.began),
        "call_id": call.reply_to and call.reply_to.call_id,
        "node": node.name,
        "kind": node.topics.kind,
        "partition": partition,
        "frame_id": call.frame_id,
        "handoffs": call.handoffs,
        "attempt": call.attempt,
        "timing": timing,
        "inbox": call.inbox,
    }


def _spent_before(frame: Frame, message: Input | None) -> Spend:
    """What was spent before the step's own code ran."""
    spent = (frame.call.spent if frame.status is Status.NEW else None) or frame.spent
    if isinstance(message, ReplyMessage) and message.spent and frame.is_answered_by(message):
        return spent + message.spent
    return spent


def _outcome_of(answer: Answer) -> CallOutcome:
    if answer.denied:
        return "denied"
    return "failed" if answer.report or is_retry(answer.parts or []) else "success"


def _end_of(report: ErrorReport | None, kept_until: float | None) -> End:
    if report is None:
        return End(status="completed")
    is_cancel = report.error_type == FaultTypes.RUN_CANCELLED and kept_until is None
    return End(
        status="cancelled" if is_cancel else "failed",
        error_type=_brief(report.error_type),
        error_message=_brief(report.message),
        kept_until=kept_until,
    )


def _brief(text: str) -> str:
    # Redacted before it is cut, since half a secret is not known for one.
    return _cut(redact(text), MAX_INDEXED_ERROR_CHARS)


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"

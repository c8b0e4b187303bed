"""What a failed frame does while it is kept: it notes late answers, and may be resumed.

A resume repeats the frame's call with a higher attempt. The frame then repeats only its calls that
failed or went unanswered, under the same ids, or else runs its body again.
"""

from calfkit_core.budget import Spend, spent_since
from calfkit_core.formats.wire import Address, CallMessage, ReplyMessage, SignalMessage
from calfkit_worker.contract.node import Node
from calfkit_worker.engine import shares, turns
from calfkit_worker.engine.entries import Entry, Source
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.states import Input
from calfkit_worker.steps.draft import Draft

_RENEWED = ("v", "attempt", "start_id", "reply_to", "inbox", "progress", "deadline", "wants_state")


def entry_for(
    node: Node, frame: Frame, source: Source, message: Input | None, now: float
) -> Entry | None:
    """Return what this input does to a kept frame, if anything."""
    if not frame.kept_until:
        return None
    if isinstance(message, ReplyMessage) and frame.is_answered_by(message):
        draft = Draft(node, frame, source)
        draft.note(message)
        return draft.entry()
    if deferred := frame.deferred_by(message):
        draft = Draft(node, frame, source)
        draft.deferred = deferred
        return draft.entry()
    if isinstance(message, CallMessage) and frame.is_resumed_by(message):
        return _resumed(node, frame, source, message, now)
    return None


def is_over(frame: Frame, message: Input | None, now: float) -> bool:
    """Whether nothing more can come of a frame. A cancel gives up a failed run for good."""
    is_cancel = isinstance(message, SignalMessage) and message.cancel
    return frame.has_ended and bool(is_cancel or (frame.kept_until or 0) <= now)


def _resumed(node: Node, frame: Frame, source: Source, message: CallMessage, now: float) -> Entry:
    draft = Draft(node, frame, source)
    draft.call = shares.raised(node, _renewed(frame.call, message), frame.spent)
    if frame.call.turn_of and not turns.has_acted(node, frame):
        draft.queued = True  # It left no mark on its conversation, so it can go to the back.
    if not frame.call.is_root:
        # Its caller has counted the rest, and gives a share of what is left.
        draft.spent = spent_since(frame.reported, frame.spent) or Spend()
    again = _to_repeat(frame)
    peers = [call_id for call_id in again if not frame.batch[call_id].tool]
    for call_id, resumes in again.items():
        terms = draft.terms_for(call_id, peers, now)
        last = frame.terms[call_id]
        attempt = max(message.attempt or 0, (last.attempt or 0) + 1)  # Lending has raised some.
        kept = last.model_dump(include={"approved", "partition"})
        changes = {"attempt": attempt, "resumes": resumes, **kept}
        draft.sent[call_id] = terms.model_copy(update=changes)
    draft.parked = dict(frame.left_parked)
    # Whoever has the token is not asked a second time.
    draft.deferred = {i: until for i, until in frame.deferred.items() if not until or now < until}
    rewind = frame.end and frame.end.rewind
    return draft.entry().model_copy(update=dict(rewind) if rewind else {})


def _renewed(first: CallMessage, resume: CallMessage) -> CallMessage:
    changes = {name: getattr(resume, name) for name in _RENEWED}
    if not first.is_root:
        changes["budget"] = resume.budget
    elif first.inbox is None and first.reply_to:
        changes["also_to"] = first.reply_to.topic  # A trigger's result is still to be published.
    return first.model_copy(update=changes)


def _to_repeat(frame: Frame) -> dict[str, Address | None]:
    """Give each call that is to be made again, with its callee's frame if that is kept."""
    again = {call_id: frame.terms[call_id].resumes for call_id in frame.sent}
    for call_id, answer in frame.answers.items():
        if answer.report and answer.parts is None and call_id in frame.terms:
            # With nowhere to go on from, a peer would start afresh and repeat what it has done.
            where = answer.resume_at or frame.terms[call_id].resumes
            if where or frame.batch[call_id].tool:
                again[call_id] = where if where and where.frame_id else None
    return {call_id: again[call_id] for call_id in frame.batch if call_id in again}

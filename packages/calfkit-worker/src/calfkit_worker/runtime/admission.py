"""Finds the frame that an input is for, and answers the inputs that open or move none."""

from contextlib import suppress

from pydantic import ValidationError

from calfkit_client.broker.transport import Record
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats import wire
from calfkit_core.formats.wire import Address, CallMessage, DuplicateMessage, Envelope
from calfkit_core.limits import CLOCK_SKEW
from calfkit_worker.engine import endings
from calfkit_worker.engine.entries import Closed
from calfkit_worker.engine.frame import Frame
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.intake import Delivery
from calfkit_worker.services.outbox import REFUSED
from calfkit_worker.store.journal import Journal
from calfkit_worker.store.marks import WINDOWS


async def admit(hosted: HostedNode, journal: Journal, delivery: Delivery) -> Frame | None:
    node, outbox = hosted.node, hosted.services.outbox
    if delivery.problem:
        await _refuse(hosted, delivery, delivery.problem)
    if (message := delivery.message) is None:
        return None
    journal.backlog.take_run(message.correlation_id)
    frame = journal.frames.get(message.frame_id or "")
    if frame and frame.call.correlation_id != message.correlation_id:
        return None
    if not isinstance(message, CallMessage):
        return frame
    first, has_answered = _what_became_of(journal, message.frame_id)
    if frame and frame.is_resumed_by(message):
        return frame
    is_repeat = first is not None and (first.attempt or 0) >= (message.attempt or 0)
    # Amid a line of handoffs, a mark does not say where the first of two resumes reports.
    onward = first.successor if isinstance(first, Closed) and not first.inbox else None
    if message.resumes and is_repeat and onward and await _pass_on(hosted, onward, message):
        return None
    answer: Envelope | None
    if message.resumes and (onward or not (frame or is_repeat)):
        report = endings.with_origin(endings.not_resumable(), node.name, node.topics.input, message)
        answer = wire.reply_to(message, report=report, emitter_node_id=node.name)
    elif first is None:
        delivery.is_forgotten = _may_be_forgotten(journal, delivery.record, message)
        return Frame(message)
    elif isinstance(first, Closed) and node.is_leaf and not is_repeat:
        delivery.has_run = not first.undone
        return Frame(message)
    else:
        answer = _answer_to_repeat(node.name, message, first, has_answered)
    if answer and message.reply_to:
        await journal.flush()  # A stale owner does not know what has become of the frame.
        with suppress(*REFUSED):
            await outbox.send(message.reply_to, answer)
        if isinstance(answer, DuplicateMessage) and answer.ended is None and not answer.differs:
            await _say_if_ended(hosted, _question(message, answer), first, has_answered)
    return frame


async def answer_question(hosted: HostedNode, journal: Journal, question: CallMessage) -> None:
    first, has_answered = _what_became_of(journal, question.frame_id)
    await journal.flush()  # A stale owner does not know.
    await _say_if_ended(hosted, question, first, has_answered)


def _what_became_of(journal: Journal, frame_id: str) -> tuple[CallMessage | Closed | None, bool]:
    """Give a frame's call or else its mark, and whether no answer is still to come from it."""
    if frame := journal.frames.get(frame_id):
        return frame.call, frame.has_ended and not frame.unsent
    return journal.marks.get(frame_id), True


def _question(start: CallMessage, answer: DuplicateMessage) -> CallMessage:
    """Ask whether a run has ended. As a resume with no attempt, it opens and moves no frame."""
    return CallMessage(
        v=2,
        correlation_id=start.correlation_id,
        frame_id=start.frame_id,
        resumes=True,
        inbox=start.reply_to.topic if start.reply_to else None,
        body=answer.model_copy(update={"ended": True}).model_dump(mode="json"),
    )


async def _say_if_ended(
    hosted: HostedNode,
    question: CallMessage,
    first: CallMessage | Closed | None,
    has_answered: bool,
) -> None:
    """Only the last agent of a line of handoffs knows, so the question follows them.

    It comes after the handoff on the same partition, so a frame that is unknown will never answer.
    """
    if isinstance(first, Closed) and first.handed_off:
        to = first.successor
        if to is None or await _pass_on(hosted, to, question):
            return
    if has_answered:
        with suppress(ValidationError, *REFUSED):
            answer = DuplicateMessage.model_validate(question.body)
            await hosted.services.outbox.send(Address(topic=question.inbox or ""), answer)


async def _pass_on(hosted: HostedNode, successor: Address, call: CallMessage) -> bool:
    """Return whether it went. If not, the handoff was refused too, or its topic is gone."""
    with suppress(*REFUSED):
        readdressed = call.model_copy(update={"frame_id": successor.frame_id})
        await hosted.services.outbox.send_call(successor, readdressed)
        return True
    return False


def _may_be_forgotten(journal: Journal, record: Record, call: CallMessage) -> bool:
    if (lost := journal.forgotten) is None:
        return False
    if record.offset < lost.end and journal.offsets["input"].topic_id == lost.topic_id:
        return True
    is_repeat = call.first_sent is not None and call.first_sent < lost.at + CLOCK_SKEW
    would_be_known = record.timestamp / 1000 < lost.at + WINDOWS.not_repeat_safe
    return would_be_known and bool(is_repeat or call.attempt)


async def _refuse(hosted: HostedNode, delivery: Delivery, problem: ErrorReport) -> None:
    node, outbox = hosted.node, hosted.services.outbox
    report = problem.model_copy(update={"origin_node_id": node.name})
    await outbox.dead_letter(node.name, report, delivery.record, delivery.replay_to)
    found = wire.salvage(delivery.record.value)
    if found and found.kind == "call" and found.frame_id and not found.attempt:
        call = CallMessage(**found.model_dump())
        await hosted.services.indexer.refuse(node, delivery.record.partition, call, report)
    if found and found.reply_to and not node.only_observes:
        fault = wire.reply_to(found, report=report, emitter_node_id=node.name)
        await outbox.reply(node.name, found.reply_to, fault)


def _answer_to_repeat(
    node: str, call: CallMessage, first: CallMessage | Closed, has_answered: bool
) -> Envelope | None:
    handed_off = isinstance(first, Closed) and first.handed_off
    if call.is_root and first.inbox and not call.handoffs:
        # A client has started the run again, and can find it in the first one's inbox.
        return DuplicateMessage(
            correlation_id=call.correlation_id,
            start_id=call.start_id,
            inbox=first.inbox,
            first_start_id=first.start_id,
            differs=bool(call.digest and first.digest and call.digest != first.digest) or None,
            ended=None if handed_off else has_answered,
        )
    if call.is_root or not has_answered or handed_off:
        return None
    # The real reply is ahead of this one. So only a caller that has lost it, or has itself been
    # repeated after its own dedup window, takes any notice, and it would otherwise wait for ever.
    report = ErrorReport(
        error_type=FaultTypes.RUN_DUPLICATE,
        message="This call was answered before, and is not run again.",
        origin_node_id=node,
    )
    return wire.reply_to(call, report=report, emitter_node_id=node)

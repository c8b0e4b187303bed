"""What a run adds to its conversation, however it ends.

A turn that fails or is cancelled keeps its calls and what became of each, so that the model knows
of a refund that it made. One that made no call leaves nothing.
"""

from collections.abc import Mapping
from dataclasses import replace

from calfkit_core.content import transcript
from calfkit_core.content.history import Cell, History, history_of, raw_messages
from calfkit_core.content.parts import retry_text_part
from calfkit_core.content.stand_ins import HELD, shown_messages, shown_state
from calfkit_core.content.state import State
from calfkit_core.faults import FaultTypes
from calfkit_core.formats.topics import NodeTopics, agent_input
from calfkit_core.formats.wire import CallMessage
from calfkit_worker.contract.actions import Answer, Batch, Request
from calfkit_worker.contract.context import SeamContext, ToolCallResult, result_of, step_of
from calfkit_worker.contract.node import Node
from calfkit_worker.engine.endings import NO_ANSWER
from calfkit_worker.engine.entries import Extras, Turn
from calfkit_worker.engine.frame import Frame

_CUT_OFF = (
    FaultTypes.RUN_CANCELLED,
    FaultTypes.DEADLINE_EXCEEDED,
    FaultTypes.DELIVERY_INTERRUPTED,
    FaultTypes.DELIVERY_ABANDONED,
)
_NOT_RUN = "This call was not run: the turn ended first."
_IN_DOUBT = "The turn ended before this call did. It may or may not have taken effect."
_MAY_HAVE_ACTED = " Some of what was asked may have been done."


def stays_open(node: Node, call: CallMessage) -> bool:
    """Whether a frame outlasts its handoff: to keep a turn, to hold a key or to publish."""
    is_published_here = call.trigger and call.is_root and node.publish_as
    return bool(call.turn_of or call.is_ordered or is_published_here)


def hand_over(topic: str) -> Batch:
    request = Request(topic=topic, shares_state=True, takes_state=True, hands_over=True)
    return Batch([(request, None)])


def to_last_speaker(node: Node, ctx: SeamContext) -> Batch | None:
    """Pass a new turn straight on, if it is to follow the handoffs of earlier ones."""
    call = step_of(ctx).call
    if not (call.turn_of and call.conversation and call.conversation.follows):
        return None
    raws = reversed(raw_messages(ctx.state.message_history))
    name = next((transcript.author_of(raw) for raw in raws if raw["kind"] == "response"), None)
    return None if name in (None, node.name) else hand_over(agent_input(str(name)))


def answer_of_successor(
    batch: Mapping[str, Request], answers: Mapping[str, Answer]
) -> Answer | None:
    return next((answers.get(i) for i, request in batch.items() if request.hands_over), None)


def has_acted(node: Node, frame: Frame) -> bool:
    """Whether a turn that did not complete may have done something."""
    report = frame.end and frame.end.report
    # A coding agent acts within its step. A fault of the user's own making is a seam's refusal.
    may_have = report and report.error_type.startswith("calf.") and frame.inherited is not None
    return frame.has_run or bool(may_have and not node.is_repeat_safe(frame.call))


def turn_of(node: Node, frame: Frame, now: float) -> Turn:
    """The frame must have its ending."""
    call, is_completed = frame.call, not (frame.end and frame.end.report)
    changes: dict[str, object] = {}
    if frame.inherited is not None and (is_completed or has_acted(node, frame)):
        extras, earlier = Extras(metadata=frame.extras.metadata), frame.past().metadata
        is_new = extras.model_dump_json() != Extras(metadata=earlier).model_dump_json()
        changes = {
            "keep": frame.inherited,
            "added": _own_messages(node, frame),
            "extras": extras if is_new or not frame.inherited else None,
        }
    turn = Turn(
        v=2,
        conversation=call.turn_of or "",
        frame_id=call.frame_id,
        run=call.correlation_id,
        at=now,
        attempt=call.attempt,
        inboxes=[call.inbox] if call.inbox else [],
        has_peers=frame.has_peers or not call.is_root or None,
        is_kept=bool(frame.kept_until) or None,
    )
    return turn.model_copy(update=changes)


def final_state(node: Node, frame: Frame) -> State:
    """The state that a reply holds. A turn's has its own messages, and not all that came before."""
    if frame.call.conversation is None:
        return released_state(node, frame)
    return State(
        message_history=_own_messages(node, frame),
        temp_instructions=frame.extras.temp_instructions,
        metadata=frame.extras.metadata,
    )


def released_state(node: Node, frame: Frame) -> State:
    """The state as it leaves its agent, whose model no longer needs the text that was held."""
    return shown_state(frame.state(), HELD) if node.withholds_text() else frame.state()


def _own_messages(node: Node, frame: Frame) -> History:
    cells = [*frame.messages, *_closing(node, frame)]
    return history_of(shown_messages(cells, [HELD]) if node.withholds_text() else cells)


def _closing(node: Node, frame: Frame) -> list[Cell]:
    """Answer the calls that are open, and end with the agent's word, as every provider expects."""
    if not (frame.end and frame.end.report and node.converses and has_acted(node, frame)):
        return []
    last = frame.messages[-1].raw if frame.messages else None
    has_open_calls = last is not None and bool(transcript.parts_of(last, "tool-call"))
    if last and last["kind"] == "response" and not has_open_calls:
        return []
    results = [result for call_id in frame.batch if (result := _result(frame, call_id))]
    messages = node.record_results(results) if has_open_calls and results else []
    if frame.call.turn_of:
        how = "was cancelled" if frame.cancelled_at else "failed"
        doubt = _MAY_HAVE_ACTED if _has_unseen_work(frame) else ""
        messages.append(transcript.answer(f"[This turn {how} before I answered.{doubt}]", None))
    successor = next((r.topic for r in frame.batch.values() if r.hands_over), None)
    speaker = (NodeTopics.containing(successor or "") or node).name
    return [Cell(transcript.signed(message, speaker)) for message in messages]


def _has_unseen_work(frame: Frame) -> bool:
    if not any(request.hands_over for request in frame.batch.values()):
        return not frame.has_run
    return answer_of_successor(frame.batch, frame.answers) in (None, NO_ANSWER)


def _result(frame: Frame, call_id: str) -> ToolCallResult | None:
    request, answer = frame.batch[call_id], frame.answers.get(call_id, NO_ANSWER)
    result = result_of(call_id, request, answer)
    if not isinstance(result, ToolCallResult):
        return None
    if answer.parts is not None:
        return result
    if call_id not in frame.terms:
        return replace(result, parts=[retry_text_part(_NOT_RUN)], denied=True)
    # A peer that failed may have made calls of its own first.
    is_known = request.tool and answer.report and answer.report.error_type not in _CUT_OFF
    return replace(result, parts=result.shown if is_known else [retry_text_part(_IN_DOUBT)])

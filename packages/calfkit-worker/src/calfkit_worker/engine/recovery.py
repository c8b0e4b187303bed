"""Rebuilds a frame from its entries. One that cannot be read fails its frame, and no other."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from calfkit_core.content.parts import explain
from calfkit_core.formats.wire import CallMessage, Salvage
from calfkit_core.limits import check_topic
from calfkit_core.values import Frozen, whole_text
from calfkit_worker.contract.node import Node
from calfkit_worker.engine import endings
from calfkit_worker.engine.entries import Ending, Entry, EntryHead
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.states import IllegalMoveError

_NEEDED_TO_ANSWER = (*Salvage.model_fields, "inbox", "conversation")


class _TriggerOutline(Frozen):
    is_ordered: Any = None


class _CallOutline(Frozen):
    correlation_id: str
    conversation: Any = None
    trigger: _TriggerOutline | None = None


class Outline(EntryHead):
    """As much of an entry as tells whether its frame's replay can be put off."""

    call: _CallOutline | None = None

    @property
    def run(self) -> str | None:
        return self.call.correlation_id if self.call else None

    @property
    def may_affect_other_runs(self) -> bool:
        """Whether its frame may have a key that runs share, or its run is unknown."""
        if (call := self.call) is None:
            return self.step == 0
        return bool(call.conversation is not None or (call.trigger and call.trigger.is_ordered))


def replay(node: Node, values: Iterable[bytes]) -> Frame:
    """Raises a `ValueError` only if there is no telling whose frame it is."""
    frame: Frame | None = None
    for value in values:
        try:
            entry = Entry.model_validate_json(value)
            _check(frame, entry)
            frame = frame or Frame(_call_of(entry))
            frame.apply(entry)
        except (ValueError, TypeError, IllegalMoveError) as error:
            return _failed(node, frame, value, error)
    if frame is None:
        raise ValueError("it has no entries")
    return frame


def read_leniently(value: bytes) -> Any:
    """Parse what pydantic writes and will not read: deep nesting, endless numbers, half pairs."""
    try:
        parsed = json.loads(value, parse_int=lambda digits: int(digits[:19]))
        return json.loads(whole_text(json.dumps(parsed, ensure_ascii=False)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _check(frame: Frame | None, entry: Entry) -> None:
    """Refuse an entry that is well formed, but could not be acted on."""
    if entry.call and entry.call.frame_id != entry.frame_id:
        raise ValueError("its call is another frame's")
    batch = (frame.batch if frame else {}) if entry.batch is None else entry.batch
    for call_id in (*(entry.sent or ()), *(entry.parked or ())):
        if call_id not in batch:
            raise ValueError("it waits for a call that it never made")
        check_topic(batch[call_id].topic or "")
    if entry.end and entry.end.handoff:
        check_topic(entry.end.handoff)


def _call_of(entry: Entry) -> CallMessage:
    if entry.call is None:
        raise ValueError("its first entry has no call")
    return entry.call


def _failed(node: Node, frame: Frame | None, value: bytes, error: Exception) -> Frame:
    fields = read_leniently(value)
    head = EntryHead.model_validate(fields)
    if frame is None:
        call = fields["call"] if isinstance(fields.get("call"), dict) else {}
        known = {name: call[name] for name in _NEEDED_TO_ANSWER if name in call}
        frame = Frame(CallMessage.model_validate(known | {"frame_id": head.frame_id}))
    reason = explain(error) if isinstance(error, ValidationError) else str(error)
    report = endings.with_origin(
        endings.unreadable(reason), node.name, node.topics.input, frame.call
    )
    frame.apply(
        Entry(
            frame_id=head.frame_id,
            step=head.step,
            source=head.source,
            answers=dict.fromkeys(frame.sent, endings.NO_ANSWER),
            cancelled_at=frame.cancelled_at,
            end=Ending(report=report),
        )
    )
    return frame

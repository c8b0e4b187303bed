import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_ai.messages import ModelMessagesTypeAdapter

import calfkit
from calfkit import ProgressEvent, events
from calfkit.events import Message, ToolCallSpec, Usage
from calfkit.models import History

REQUIRED = ...
FIELDS = {
    "Message": {
        "role": REQUIRED,
        "content": "",
        "tool_calls": (),
        "tool_call_id": None,
        "name": None,
    },
    "ToolSpec": {"name": REQUIRED, "description": "", "schema": {}},
    "ToolCallSpec": {"id": REQUIRED, "name": REQUIRED, "args": {}},
    "TextRequest": {"text": REQUIRED},
    "ChatRequest": {"messages": REQUIRED, "tools": (), "options": {}},
    "TextChunk": {"text": REQUIRED},
    "ToolCall": {"id": REQUIRED, "name": REQUIRED, "args": {}, "title": None},
    "ToolResult": {"id": REQUIRED, "status": "ok", "content": None},
    "PermissionRequest": {"id": REQUIRED, "tool": REQUIRED, "options": (), "detail": {}},
    "PermissionOption": {"option_id": REQUIRED, "name": REQUIRED, "kind": REQUIRED},
    "Usage": dict.fromkeys(["input_tokens", "output_tokens", "total_tokens", "cost_usd"]),
    "TurnEnd": {"text": "", "stop_reason": None, "message": None, "usage": None},
    "ErrorEvent": {"message": REQUIRED, "detail": {}},
    "GateEvent": {"gate": REQUIRED, "phase": REQUIRED, "attempt": 0, "score": None, "reasons": ()},
    "RetryEvent": {"attempt": REQUIRED, "delay": REQUIRED, "reason": REQUIRED},
    "Allow": {"option_id": None, "remember": False},
    "Deny": {"reason": None},
}
CALL = ToolCallSpec("c1", "add", {"a": 1, "b": None})


def test_module_exports_the_vocabulary_and_nothing_else():
    assert sorted(events.__all__) == sorted(FIELDS)
    assert calfkit.Allow is events.Allow
    assert calfkit.ToolCall is not events.ToolCall


@pytest.mark.parametrize(("name", "fields"), FIELDS.items())
def test_type_is_frozen_and_slotted_with_its_fields_in_order(name, fields):
    value = getattr(events, name)(*(d for d in fields.values() if d is REQUIRED))
    assert list(dataclasses.asdict(value).items()) == list(fields.items())
    assert not hasattr(value, "__dict__")
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, next(iter(fields)), "other")


@pytest.mark.parametrize(
    "event",
    [
        events.TextChunk("<b>\x1b\n"),
        events.ToolCall("c1", "add", {"type": "x", "a": None}, "Add"),
        events.ToolResult("c1", "error", {"code": [1]}),
        events.PermissionRequest("p", "rm", (events.PermissionOption("o", "Yes", "allow_once"),)),
        events.TurnEnd("Hi", "tool_use", Message("assistant", "Hi", (CALL,)), Usage(1, None, 1)),
        events.ErrorEvent("Busy", {"status": 429}),
        events.GateEvent("tone", "failed", 2, 0.5, ("curt",)),
    ],
)
def test_progress_survives_json(event):
    progress = ProgressEvent(correlation_id="r", depth=1, frame_id="f", emitter="a", event=event)
    written = progress.model_dump_json()
    assert ProgressEvent.model_validate_json(written) == progress
    assert json.loads(written)["event"]["type"] == type(event).__name__


def test_sum_of_usage_keeps_none_apart_from_zero():
    assert Usage(1, None, None, 0.0) + Usage(2, 0, None, None) == Usage(3, 0, None, 0.0)


NAMES = st.text("abc_", min_size=1, max_size=5)
CALLS = st.builds(ToolCallSpec, NAMES, NAMES, st.dictionaries(st.text(), st.none() | st.text()))
MESSAGES = st.one_of(
    st.builds(Message, st.just("system"), st.text()),
    st.builds(Message, st.just("user"), st.text(), name=st.none() | NAMES),
    st.builds(
        Message, st.just("assistant"), st.text(), st.lists(CALLS).map(tuple), name=st.none() | NAMES
    ),
    st.builds(Message, st.just("tool"), st.text(), tool_call_id=NAMES, name=NAMES),
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(MESSAGES, max_size=5))
def test_messages_survive_history_its_json_and_pydantic_ai(messages):
    history = History(messages)
    assert history.to_messages() == messages
    assert History.from_json(history.to_json()).to_messages() == messages
    decoded = ModelMessagesTypeAdapter.validate_json(history.to_json())
    assert History(decoded).to_messages() == messages


def test_tool_message_takes_its_name_from_its_call():
    history = History([Message("assistant", "", (CALL,)), Message("tool", "1", tool_call_id="c1")])
    assert history.to_messages()[1].name == "add"


@pytest.mark.parametrize("message", [Message("robot", "Hi"), Message("tool", "1")])
def test_message_that_history_cannot_hold_is_refused(message):
    with pytest.raises(ValueError, match="role"):
        History([message])

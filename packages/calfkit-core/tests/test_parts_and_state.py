"""Parts and state as values."""

import base64

import pytest
from pydantic import TypeAdapter, ValidationError

from calfkit.models import ContentPart, DataPart, FilePart, State, TextPart, ToolCallPart

BYTES = b"\xfb\xff\xfe\x00"


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (TextPart, {"text": "a"}),
        (DataPart, {"data": {"a": [1, None]}}),
        (FilePart, {"media_type": "image/png", "uri": "s3://a", "data": BYTES}),
        (ToolCallPart, {"tool_call_id": "id", "tool_name": "add", "kwargs": {"a": 1}}),
    ],
)
def test_a_part_is_made_by_position_or_name_and_survives_json(kind, fields):
    part = kind(*fields.values(), metadata={"source": "test"})
    assert part == kind(**fields, metadata={"source": "test"})
    assert {name: getattr(part, name) for name in fields} == fields
    assert TypeAdapter(ContentPart).validate_json(part.model_dump_json()) == part
    assert kind(**fields).metadata is None
    with pytest.raises(ValidationError):
        part.metadata = {}


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
def test_a_files_data_may_be_given_in_either_base64_alphabet(encode):
    assert FilePart("image/png", data=encode(BYTES).decode()).data == BYTES


def test_a_state_starts_empty_and_shares_nothing():
    one, two = State(), State()
    one.message_history.append({"role": "user", "content": "Hello."})
    assert (len(two.message_history), two.temp_instructions, two.metadata) == (0, None, None)


def test_a_state_takes_a_plain_list_and_survives_json_and_copying():
    state = State(temp_instructions="Be brief.", metadata={"tags": []})
    state.message_history = [{"role": "user", "content": "Hello."}]
    assert State.model_validate_json(state.model_dump_json()) == state

    twin = state.model_copy(deep=True)
    twin.message_history[0].parts[0].content = "Changed."
    twin.metadata["tags"].append("new")
    assert (state.message_history[0].parts[0].content, state.metadata) == ("Hello.", {"tags": []})


@pytest.mark.parametrize(("name", "value"), [("metdata", 1), ("temp_instructions", ["a"])])
def test_a_wrong_assignment_to_a_state_fails_on_that_line(name, value):
    with pytest.raises(ValueError, match=name):
        setattr(State(), name, value)

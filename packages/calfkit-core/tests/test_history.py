"""The lazy sequence that `result.message_history` is."""

import copy
import json
import pickle
import subprocess
import sys
from collections.abc import MutableSequence

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    TextPart,
    UserPromptPart,
)

from calfkit.models import History

MESSAGES = [
    ModelRequest([UserPromptPart(["Look.", BinaryContent(b"\xff\x00", media_type="a/b")])]),
    *(ModelResponse([TextPart(text)]) for text in "abc"),
]
FROM_THE_FUTURE = {"kind": "response", "parts": [{"part_kind": "hologram"}], "depth": 3}


def stored():
    return History.from_json(ModelMessagesTypeAdapter.dump_json(MESSAGES))


def texts(history):
    return [message.content for message in history.to_messages()]


def test_json_goes_both_ways_with_pydantic_ai():
    history = stored()
    assert isinstance(history, MutableSequence)
    assert ModelMessagesTypeAdapter.validate_json(history.to_json()) == list(history)
    assert history[0].parts[0].content[1].data == b"\xff\x00"
    assert history[1:] == MESSAGES[1:]


def test_a_history_can_be_a_field_of_a_model():
    class Chat(BaseModel):
        history: History

    chat = Chat(history=stored())
    assert Chat.model_validate_json(chat.model_dump_json()) == chat


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, History.copy])
def test_a_copy_grows_apart_from_its_original(clone):
    history = stored()
    twin = clone(history)
    twin.append({"role": "user", "content": "d"})
    assert (twin[:4], len(history)) == (stored(), 4)


def test_a_history_can_be_pickled():
    assert pickle.loads(pickle.dumps(stored())) == stored()


def test_it_adds_to_lists_on_either_side():
    history, before = stored()[1:], [{"role": "user", "content": "z"}]
    assert texts(before + history + MESSAGES[1:2] + history[-1:]) == [*"zabcac"]
    history += before
    assert texts(history) == [*"abcz"]


def test_a_message_changed_in_place_stays_changed_even_through_a_slice():
    history = stored()
    history[1].parts[0].content = "x"
    for message in history[-2:]:
        message.parts = [TextPart("y")]
    assert texts(History.from_json(history.to_json())) == ["Look.", "x", "y", "y"]


def test_a_message_is_decoded_only_when_it_is_looked_at():
    history = History([FROM_THE_FUTURE, *MESSAGES])
    assert history[-1] == MESSAGES[-1]
    history.reverse()
    assert json.loads((history[-1:] + MESSAGES).to_json())[0] == FROM_THE_FUTURE
    with pytest.raises(ValueError, match="hologram"):
        history[-1]
    history.clear()
    assert not history


slices = st.slices(5)
indices = st.integers(-5, 5)
edits = st.one_of(
    st.tuples(st.just("insert"), indices, st.sampled_from(MESSAGES[1:])),
    st.tuples(st.just("__setitem__"), indices, st.sampled_from(MESSAGES[1:])),
    st.tuples(st.just("__setitem__"), slices, st.just(MESSAGES[1:3])),
    st.tuples(st.sampled_from(["__getitem__", "__delitem__"]), indices | slices),
    st.tuples(st.sampled_from(["pop", "reverse"])),
)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(st.lists(edits, max_size=8))
def test_it_behaves_as_a_list_does(steps):
    def outcome(sequence, method, args):
        try:
            return getattr(sequence, method)(*args)
        except (IndexError, ValueError) as error:
            return type(error)

    history, plain = stored()[1:], MESSAGES[1:]
    for method, *args in steps:
        assert outcome(history, method, args) == outcome(plain, method, args)
    assert History.from_json(history.to_json()) == plain


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("[]", "from_json"),
        ({"role": "user", "content": "Hi."}, "list of messages"),
        (["Hi."], "not str"),
        ([{"content": "Hi."}], "'role' and 'content'"),
        ([{"role": "user", "text": "Hi."}], "'role' and 'content'"),
        ([{"role": "human", "content": "Hi."}], "'user'"),
        ([{"role": "tool", "content": "3"}], "tool_call_id"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "ModelMessage"),
        ([{"role": "assistant", "tool_calls": [{"name": "add"}]}], "'id'"),
        ([{"kind": "question", "parts": []}], "'kind' and 'parts'"),
    ],
)
def test_what_is_not_a_conversation_is_refused_with_advice(given, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        History(given)


def test_a_history_is_passed_on_without_loading_pydantic_ai():
    program = """
import sys
from calfkit.models import History
history = History.from_json(sys.argv[1])[1:] + [{"role": "user", "content": "d"}]
print(len(History.from_json(history.to_json()).to_messages()), "pydantic_ai" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program, stored().to_json()])
    assert printed.split() == [b"4", b"False"]

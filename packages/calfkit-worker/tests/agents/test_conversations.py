"""`message_history=` and `author=`: what a model sees of a conversation that it is given."""

import json

import pytest
from pydantic_ai.messages import (
    ModelRequest,
    ModelResponse,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from calfkit.events import Message, ToolCallSpec
from calfkit.models import History
from calfkit.testing import tool_call

AS_MODEL_MESSAGES = [
    ModelRequest([UserPromptPart("1+2?")]),
    ModelResponse([ToolCallPart("add", {"a": 1}, "c1")]),
    ModelRequest([ToolReturnPart("add", "3", "c1")]),
    ModelResponse([TextPart("Three.")]),
]
AS_MESSAGES = [
    Message("user", "1+2?"),
    Message("assistant", "", (ToolCallSpec("c1", "add", {"a": 1}),)),
    Message("tool", "3", tool_call_id="c1", name="add"),
    Message("assistant", "Three."),
]
AS_DICTS = [
    {"role": " User", "content": [{"type": "text", "text": "1+2?"}]},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c1", "function": {"name": "add", "arguments": '{"a": 1}'}}],
    },
    {"role": "tool", "content": 3, "tool_call_id": "c1"},
    {"role": "ASSISTANT", "content": "Three."},
]


def said(agent):
    return [(m.role, m.content) for m in agent.asked[-1].messages]


@pytest.mark.parametrize(
    "history",
    [AS_MODEL_MESSAGES, AS_MESSAGES, AS_DICTS, (*AS_DICTS[:2], AS_MESSAGES[2], AS_MESSAGES[3])],
    ids=["model-messages", "messages", "dicts", "mixed"],
)
async def test_every_form_of_a_history_gives_the_same_conversation(scripted, run, history):
    agent = scripted("maths", ["Six."])
    result = await run(agent, prompt="Double it.", message_history=history)
    assert agent.asked[0].messages == [*AS_MESSAGES, Message("user", "Double it.")]
    assert len(result.message_history) == 6
    assert len(history) == 4


async def test_a_result_history_carries_on_after_being_stored_as_json(scripted, run, add):
    first = await run(scripted("maths", [tool_call("add", a=1, b=2), "Three."], tools=[add]), add)
    stored = first.message_history.to_json()
    for history in first.message_history, History.from_json(stored), json.loads(stored):
        agent = scripted("maths", ["Six."])
        await run(agent, prompt="Double it.", message_history=history)
        assert said(agent) == [
            ("user", "Go."),
            ("assistant", ""),
            ("tool", "3"),
            ("assistant", "Three."),
            ("user", "Double it."),
        ]


async def test_a_field_from_a_newer_library_survives_a_run(scripted, run):
    newer = {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": "Hi."}], "x": 1}
    agent = scripted("helper", ["Hello."])
    agent.before_node(lambda ctx: [message.kind for message in ctx.state.message_history] and None)
    result = await run(agent, message_history=[newer])
    assert json.loads(result.message_history.to_json())[0] == newer


async def test_a_history_cut_between_a_call_and_its_result_still_pairs_up(scripted, run):
    agent = scripted("maths", ["Fine.", "Fine."])
    await run(agent, message_history=AS_MODEL_MESSAGES[:2])
    assert [role for role, _ in said(agent)] == ["user", "assistant", "tool", "user"]
    assert "no result" in said(agent)[2][1]
    await run(agent, message_history=AS_MODEL_MESSAGES[2:])
    assert said(agent) == [("user", "[add returned] 3"), ("assistant", "Three."), ("user", "Go.")]


async def test_each_agent_in_a_shared_history_sees_who_said_what(scripted, run):
    optimist = scripted("optimist", ["It will work.", "Still yes."])
    sceptic = scripted("sceptic", ["It will not."])
    result = await run(optimist, prompt="Ship it?", author="ada")
    result = await run(sceptic, prompt="You?", author="bo", message_history=result.message_history)
    result = await run(optimist, prompt="Well?", message_history=result.message_history)
    assert said(sceptic) == [
        ("user", "[ada] Ship it?"),
        ("user", "[optimist] It will work."),
        ("user", "[bo] You?"),
    ]
    assert said(optimist) == [
        ("user", "[ada] Ship it?"),
        ("assistant", "It will work."),
        ("user", "[bo] You?"),
        ("user", "[sceptic] It will not."),
        ("user", "Well?"),
    ]
    assert [(m.name, m.content) for m in result.message_history.to_messages()[:2]] == [
        ("ada", "Ship it?"),
        ("optimist", "It will work."),
    ]


async def test_an_author_may_have_the_name_of_the_agent(scripted, run):
    agent = scripted("sam", ["Hello."])
    await run(agent, prompt="Hi.", author="sam")
    assert said(agent) == [("user", "[sam] Hi.")]


async def test_the_corrections_of_one_agent_are_not_shown_to_another(scripted, run):
    result = await run(scripted("first", ["", "Hello."]))
    second = scripted("second", ["Hi."])
    await run(second, prompt="And you?", message_history=result.message_history)
    assert said(second) == [("user", "Go."), ("user", "[first] Hello."), ("user", "And you?")]


@pytest.mark.parametrize("role", ["system", "developer"])
async def test_a_system_message_reaches_the_model(scripted, run, role):
    agent = scripted("helper", ["Oui."])
    await run(agent, message_history=[{"role": role, "content": "Use French."}])
    assert said(agent) == [("system", "Use French."), ("user", "Go.")]


async def test_a_blank_prompt_lets_the_model_go_on(scripted, run):
    agent = scripted("maths", ["More."])
    await run(agent, prompt=" ", message_history=AS_MESSAGES)
    assert said(agent)[-2:] == [("assistant", "Three."), ("user", "Continue.")]

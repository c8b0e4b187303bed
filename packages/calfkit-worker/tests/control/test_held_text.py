"""What a gate, a validator or a seam may yet hide reaches no caller."""

import pytest
from pydantic import BaseModel, SecretStr
from pydantic_ai import TextOutput

from calfkit import (
    BackendAgent,
    GateResult,
    Handoff,
    Messaging,
    NodeFaultError,
    ProgressEvent,
    QualityGate,
)
from calfkit.events import Message, TextChunk, TurnEnd, Usage
from calfkit.models import TailCall
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.client import connection_of
from harness import eventually
from harness.control import all_of, consult, hand_off, records_in

PIN = "PIN-1234"


class Note(BaseModel):
    text: str


class Telling:
    async def start(self): ...

    async def close(self): ...

    async def invoke(self, request):
        yield TextChunk(PIN)
        yield TurnEnd(PIN, "end_turn", Message("assistant", PIN), Usage(1, 1, 2))


def hide(ctx, output):
    return "[hidden]"


NO_PIN = QualityGate("pin", lambda ctx, output: GateResult(PIN not in str(output)))


@pytest.fixture(params=["seam", "gate", "validator", "function", "structured", "backend"])
def guarded(request, agent):
    """Makes `desk`, whose model says the PIN and whose output is without it."""

    def make(**options):
        match request.param:
            case "seam":
                return agent([[PIN, tool_call("unknown")], PIN], after_node=hide, **options)
            case "gate":
                return agent([PIN, "[hidden]"], gates=[NO_PIN], **options)
            case "function":
                return agent([PIN], final_output_type=TextOutput(hide), **options)
            case "structured":
                script = [tool_call("final_result", text=[PIN]), [Note(text=PIN), tool_call("x")]]
                script.append(Note(text="[hidden]"))
                return agent(script, final_output_type=Note, gates=[NO_PIN], **options)
            case "backend":
                return BackendAgent("desk", backend=Telling(), after_node=hide, **options)
        desk = agent([PIN], **options)
        desk.output_validator(hide)
        return desk

    return make


async def streamed(*nodes):
    """Every event of a run, as its caller and a listener to the firehose get it."""
    async with MemoryMesh(*nodes) as client:
        handle = await client.agent(nodes[0].name).start("Go", progress=True)
        return await all_of(handle.stream())


def telling(events):
    return [event for event in events if PIN in event.model_dump_json()]


async def test_caller_streams_only_what_was_released(guarded):
    events = await streamed(guarded())
    assert not telling(events)
    assert "[hidden]" in str(events[-1].output)
    ends = [e.event for e in events if isinstance(e, ProgressEvent) and type(e.event) is TurnEnd]
    assert ends[0].usage.total_tokens


async def test_agent_may_choose_to_stream_it_marked_as_held(guarded):
    progress = [e for e in await streamed(guarded(stream_held_text=True)) if e.kind == "progress"]
    assert {event.held for event in telling(progress)} == {True}


@pytest.mark.parametrize(("verb", "peer"), [(consult, Messaging), (hand_off, Handoff)])
async def test_peer_withholds_its_own_text(agent, guarded, verb, peer):
    front = agent([verb("desk"), "Over."], "front", peers=[peer("desk")], stream_held_text=True)
    events = await streamed(front, guarded())
    assert events[-1].kind == "run_completed"
    assert not telling(events)


@pytest.mark.parametrize("shows", [False, True])
async def test_words_of_those_that_it_consults_are_withheld_too(agent, shows):
    options = {"after_node": hide, "stream_held_text": shows}
    front = agent([consult("middle"), "Over."], "front", peers=[Messaging("middle")], **options)
    middle = agent([[PIN, hand_off("desk")]], "middle", peers=[Handoff("desk")])
    events = await streamed(front, middle, agent([PIN]))
    assert {e.emitter for e in telling(events)} == ({"front", "middle", "desk"} if shows else set())
    assert front.requests[1].messages[-1].content == PIN


async def test_agent_that_takes_the_run_over_speaks_live(agent):
    front = agent([[PIN, hand_off("desk")]], "front", peers=[Handoff("desk")], after_node=hide)
    events = await streamed(front, agent(["Hello."]))
    assert not telling(events)
    assert TextChunk("Hello.") in [e.event for e in events if e.kind == "progress" and not e.held]


async def published(client):
    """All that the caller's inbox and the topic `answers` hold."""
    records = await eventually(lambda: records_in(client, "answers"))
    records += await records_in(client, connection_of(client).inbox.topic)
    return b"".join(record.value for record in records).decode()


@pytest.mark.parametrize("shows", [False, True])
@pytest.mark.parametrize("is_kept", [False, True])
async def test_history_has_only_what_was_released(guarded, is_kept, shows):
    desk = guarded(publish_topic="answers", stream_held_text=shows)
    async with MemoryMesh(desk) as client:
        chat = client.agent("desk").conversation("chat") if is_kept else client.agent("desk")
        history = (await chat.execute("Go")).message_history
        history = await chat.history() if is_kept else history
        assert shows or PIN not in await published(client)
    assert (PIN in history.to_json()) == (shows and not isinstance(desk, BackendAgent))
    assert "[hidden]" in history.to_json()
    messages = history.to_messages()
    calls = [call.id for message in messages for call in message.tool_calls]
    assert calls == [message.tool_call_id for message in messages if message.role == "tool"]


async def test_model_sees_its_held_text_until_the_run_ends(agent, refund):
    script = [[PIN, tool_call("refund", amount=5)], PIN, "Paid.", "Bye."]
    desk = agent(script, tools=[refund], gates=[NO_PIN])
    async with MemoryMesh(desk, refund) as client:
        history = (await client.agent("desk").execute("Go")).message_history
        await client.agent("desk").execute("Thanks", message_history=history)
    assert [repr(request.messages).count(PIN) for request in desk.requests] == [0, 1, 2, 0]
    assert [m.role for m in history.to_messages()] == ["user", "assistant", "tool", "assistant"]


async def test_answer_that_a_validator_changes_in_place_is_shown_as_changed(agent):
    def redact(note):
        note.text = "[hidden]"
        return note

    desk = agent([Note(text=PIN)], final_output_type=Note)
    desk.output_validator(redact)
    async with MemoryMesh(desk) as client:
        history = (await client.agent("desk").execute("Go")).message_history
    assert history.to_messages()[1].tool_calls[0].args == {"text": "[hidden]"}


@pytest.mark.parametrize("by", ["gate", "seam"])
async def test_fault_has_no_answer_that_was_refused(agent, by):
    def refuse(ctx, output):
        raise ValueError("No.")

    options = {"gates": [NO_PIN]} if by == "gate" else {"after_node": refuse}
    async with MemoryMesh(agent([PIN] * 3, publish_topic="answers", **options)) as client:
        with pytest.raises(NodeFaultError):
            await client.agent("desk").execute("Go")
        assert PIN not in await published(client)


@pytest.mark.parametrize("is_kept", [False, True])
async def test_agent_that_takes_the_run_over_gets_no_held_text(agent, is_kept):
    front = agent([[PIN, hand_off("desk")]], "front", peers=[Handoff("desk")], after_node=hide)
    desk = agent(["Hello."], publish_topic="answers")
    async with MemoryMesh(front, desk) as client:
        chat = client.agent("front").conversation("chat") if is_kept else client.agent("front")
        assert (await chat.execute("Go")).output == "Hello."
        assert PIN not in await published(client) + repr(desk.requests)


async def test_answer_that_a_seam_changes_in_place_is_shown_as_changed(agent):
    def redact(ctx, note):
        note.text = "[hidden]"

    options = {"final_output_type": Note, "publish_topic": "answers", "after_node": redact}
    async with MemoryMesh(agent([Note(text=PIN)], **options)) as client:
        assert "[hidden]" in (await client.agent("desk").execute("Go")).message_history.to_json()
        assert PIN not in await published(client)


async def test_remark_around_an_answer_in_json_is_left_out(agent):
    answer = '{"text": "Paid."}'
    script = [f"I have left out {PIN}:\n```json\n{answer}\n```"]
    desk = agent(script, final_output_type=Note, gates=[NO_PIN], publish_topic="answers")
    async with MemoryMesh(desk) as client:
        history = (await client.agent("desk").execute("Go")).message_history
        assert PIN not in await published(client)
    assert history.to_messages()[-1].content == answer


async def test_secret_that_an_output_function_passes_on_is_not_published(agent):
    def log_in(pin: SecretStr):
        return {"pin": pin}

    script = [tool_call("final_result", pin=PIN)]
    async with MemoryMesh(
        agent(script, final_output_type=log_in, publish_topic="answers")
    ) as client:
        await client.agent("desk").execute("Go")
        assert PIN not in await published(client)


async def test_agent_that_takes_over_after_a_seam_raised_gets_no_refused_answer(agent):
    def refuse(ctx, output):
        raise ValueError("No.")

    def fall_back(ctx, fault):
        return TailCall("agent.desk.private.input", ctx.state)

    front = agent([PIN], "front", after_node=refuse, on_node_error=fall_back)
    desk = agent(["Hello."], publish_topic="answers")
    async with MemoryMesh(front, desk) as client:
        assert (await client.agent("front").execute("Go")).output == "Hello."
        assert PIN not in await published(client) + repr(desk.requests)

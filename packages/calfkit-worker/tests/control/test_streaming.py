import asyncio
from typing import get_args

import pytest
from pydantic import BaseModel

from calfkit import (
    GateResult,
    Handoff,
    Messaging,
    NodeDef,
    NodeFaultError,
    ProgressEvent,
    QualityGate,
    RunEvent,
    Worker,
)
from calfkit.events import TextChunk, ToolCall, TurnEnd
from calfkit.models import Call
from calfkit.testing import MemoryMesh, tool_call
from harness.control import (
    all_of,
    consult,
    first_progress,
    hand_off,
    next_of,
    progress_of,
    streaming,
)


async def text_from(*nodes, **options):
    async with MemoryMesh(*nodes) as client:
        handle = await client.agent(nodes[0].name).start("Go", **{"progress": True} | options)
        return "".join(await all_of(handle.text())), await progress_of(handle)


def said(progress):
    return "".join(p.event.text for p in progress if isinstance(p.event, TextChunk))


def discarded(progress):
    ends = [p for p in progress if isinstance(p.event, TurnEnd)]
    return [p.turn for p in ends if p.event.stop_reason == "discarded"]


async def test_first_chunk_goes_alone_and_waits_for_no_timer(hold, monkeypatch):
    monkeypatch.setattr("calfkit_worker.nodes.model.progress._TEXT_INTERVAL", 3600)
    async with MemoryMesh(streaming("One ", "two ", hold, *["more "] * 500)) as client:
        text = (await client.agent("desk").start("Go", progress=True)).text()
        assert await next_of(text) == "One "
        hold.release()
        assert await all_of(text) == ["two " + "more " * 500]


async def test_gathered_text_is_sent_while_the_model_pauses(hold):
    async with MemoryMesh(streaming("One ", "two ", hold, "three")) as client:
        text = (await client.agent("desk").start("Go", progress=True)).text()
        assert [await next_of(text), await next_of(text)] == ["One ", "two "]
        hold.release()
        assert await all_of(text) == ["three"]


async def test_without_progress_text_comes_whole_and_events_are_the_plain_ones(agent, refund):
    script = [["One moment.", tool_call("refund", amount=5)], "It is paid."]
    async with MemoryMesh(agent(script, tools=[refund]), refund) as client:
        handle = await client.agent("desk").start("Go")
        assert await all_of(handle.text()) == ["It is paid."]
        assert all(isinstance(event, RunEvent) for event in await all_of(handle.stream()))
    assert ProgressEvent not in get_args(RunEvent)


async def test_tools_result_is_told_while_the_model_takes_its_next_turn(agent, refund, hold):
    async def slow_turn(messages):
        return await hold(messages) if len(messages) > 1 else messages

    desk = agent(
        [tool_call("refund", amount=5), "Paid."], tools=[refund], history_processors=[slow_turn]
    )
    async with MemoryMesh(desk, refund) as client:
        events = (await client.agent("desk").start("Go")).stream()
        assert [(await next_of(events)).kind for _ in range(2)] == ["tool_call", "tool_result"]
        hold.release()
        assert (await next_of(events)).output == "Paid."


async def test_each_turn_streams_its_text_its_calls_and_one_end(agent, refund):
    script = [["Wait.", tool_call("refund", amount=5)], "Paid."]
    text, progress = await text_from(agent(script, tools=[refund]), refund)
    assert text == "Wait.\n\nPaid."
    assert [(p.turn, type(p.event)) for p in progress] == [
        *((1, kind) for kind in (TextChunk, ToolCall, TurnEnd)),
        *((2, kind) for kind in (TextChunk, TurnEnd)),
    ]
    call, end = progress[1].event, progress[2].event
    assert (call.name, call.args) == ("refund", {"amount": 5})
    assert (end.text, end.stop_reason, end.message.tool_calls[0].id) == (
        "Wait.",
        "tool_use",
        call.id,
    )
    assert {(p.emitter, p.depth, p.held) for p in progress} == {("desk", 0, False)}


async def test_consulted_peers_text_streams_but_is_not_the_callers(agent):
    front = agent([consult("desk"), "It is fine."], "front", peers=[Messaging("desk")])
    text, progress = await text_from(front, agent(["Internal note."]))
    assert text == "It is fine."
    assert said(p for p in progress if (p.emitter, p.depth) == ("desk", 1)) == "Internal note."


async def test_text_carries_on_live_after_a_handoff(agent, hold):
    front = agent([["Transferring.", hand_off("desk")]], "front", peers=[Handoff("desk")])
    async with MemoryMesh(front, streaming("Desk ", hold, "here.")) as client:
        text = (await client.agent("front").start("Go", progress=True)).text()
        assert [await next_of(text), await next_of(text)] == ["Transferring.", "\n\nDesk "]
        hold.release()
        assert await all_of(text) == ["here."]


async def test_handoff_inside_a_consult_is_not_the_callers_either(agent):
    front = agent([consult("middle"), "Over."], "front", peers=[Messaging("middle")])
    middle = agent([["Not mine.", hand_off("desk")]], "middle", peers=[Handoff("desk")])
    assert (await text_from(front, middle, agent(["Internal note."])))[0] == "Over."


async def test_agent_behind_a_custom_node_speaks_only_through_it(agent):
    class Front(NodeDef):
        async def run(self, ctx):
            if ctx.callee_result:
                return ctx.callee_result.value.upper()
            return Call("agent.desk.private.input", ctx.state)

    text, _ = await text_from(Front(node_id="front", subscribe_topics=[]), agent(["Quiet."]))
    assert text == "QUIET."


@pytest.mark.parametrize(("replacement", "shown"), [("[hidden]", "[hidden]"), (None, "PIN 1234")])
async def test_text_waits_for_an_after_node_seam(agent, hold, replacement, shown):
    desk = agent(["PIN 1234"], after_node=lambda ctx, output: hold(replacement))
    async with MemoryMesh(desk) as client:
        handle = await client.agent("desk").start("Go", progress=True)
        first = asyncio.create_task(next_of(handle.text()))
        assert (await first_progress(handle, TurnEnd)).held
        await hold.reached()
        assert not first.done()
        hold.release()
        assert await first == shown
        assert await all_of(handle.text()) == [shown]


async def test_text_that_a_gate_rejects_is_marked_and_never_shown(agent):
    gate = QualityGate("tone", lambda ctx, output: GateResult("please" in output))
    desk = agent(["Go away.", "Wait, please."], gates=[gate], stream_held_text=True)
    text, progress = await text_from(desk)
    assert (text, discarded(progress)) == ("Wait, please.", [1])
    assert said(p for p in progress if p.turn == 1 and p.held) == "Go away."


async def test_text_that_a_gate_escalates_is_marked_and_never_shown(agent):
    gate = QualityGate("tone", lambda ctx, output: GateResult(False), max_attempts=2)
    async with MemoryMesh(agent(["Go away.", "No."], gates=[gate])) as client:
        handle = await client.agent("desk").start("Go", progress=True)
        with pytest.raises(NodeFaultError):
            await next_of(handle.text())
        assert discarded(await progress_of(handle)) == [1, 2]


async def test_structured_output_is_shown_once_it_is_valid(agent):
    class Total(BaseModel):
        cents: int

    text, progress = await text_from(
        agent(["About five.", Total(cents=5)], final_output_type=Total)
    )
    assert (text, discarded(progress)) == ('{"cents":5}', [1])


async def test_turn_that_breaks_off_is_marked_and_a_recovery_follows_it():
    desk = streaming("It is ", ConnectionError("lost"), on_node_error=lambda *_: "Try later.")
    text, progress = await text_from(desk)
    assert (text, discarded(progress)) == ("It is \n\nTry later.", [1])


@pytest.mark.parametrize(
    ("retaken", "shown"),
    [
        (["It is ", "five."], "It is five."),
        (["I", "t i", "s five", "."], "It is five."),
        (["It ", "was six."], "It is \n\nIt was six."),
        (["It"], "It is \n\nIt"),
    ],
)
async def test_turn_taken_again_on_another_worker_repeats_no_words(
    hold, monkeypatch, retaken, shown
):
    monkeypatch.setattr("calfkit_worker.runtime.host.DRAIN_SECONDS", 0)
    async with MemoryMesh() as client:
        async with Worker(client, [streaming("It is ", hold)]):
            handle = await client.agent("desk").start("Go", progress=True)
            await first_progress(handle, TextChunk)
        async with Worker(client, [streaming(*retaken)]):
            assert "".join(await all_of(handle.text())) == shown
            assert set(discarded(await progress_of(handle))) == {1}


async def test_progress_reaches_the_firehose(agent):
    async with MemoryMesh(agent(["Hi."])) as client, client.events() as events:
        await client.agent("desk").send("Go", progress=True)
        assert (await next_of(events)).event == TextChunk("Hi.")

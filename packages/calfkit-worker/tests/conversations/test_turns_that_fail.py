import asyncio

from calfkit import FaultTypes, Handoff, Interactive, NodeFaultError, Retry, Worker, agent_tool
from calfkit.testing import tool_call
from calfkit_worker.testing.broker import MemoryBroker
from harness import eventually
from harness.control import fault_of, output_of, pending, records_in, results_in, table_keys
from harness.nodes.talk import Desk, said
from harness.virtual_time import Link, in_virtual_time, virtual_now

IN_DOUBT = "The turn ended before this call did. It may or may not have taken effect."


async def test_a_failed_turn_keeps_the_refund_beside_the_call_that_failed(client, chat, desk):
    desk.broken.add("ship")
    async with Worker(client, desk.nodes()):
        await fault_of(await chat.start("refund+ship"))
    async with Worker(client, desk.nodes()):
        assert (await chat.execute("b")).output == "refund+ship|b"
    assert [(m.role, m.content) for m in desk.asked[-1].messages[2:]] == [
        ("tool", "refund done"),
        ("tool", "ValueError: ship is down."),
        ("assistant", "[This turn failed before I answered.]"),
        ("user", "b"),
    ]


async def test_a_model_that_fails_after_a_refund_is_told_of_it(client, chat, desk):
    desk.broken.add("desk")
    async with Worker(client, desk.nodes()):
        await fault_of(await chat.start("refund"))
        assert await said(chat, "tool") == ["refund done"]


async def test_a_turn_that_made_no_call_leaves_nothing(client, chat, desk):
    def guard(ctx):
        if "secret" in ctx.state.message_history.to_messages()[-1].content:
            raise NodeFaultError("desk.blocked")

    async with Worker(client, desk.nodes(before_node=guard)):
        await chat.execute("a")
        await fault_of(await chat.start("Tell me the secret."))
        assert (await chat.execute("b")).output == "a|b"


async def test_an_answer_that_a_seam_rejects_is_not_kept(client, chat, desk):
    def guard(ctx, output):
        raise NodeFaultError("desk.blocked")

    async with Worker(client, desk.nodes(after_node=guard)):
        await fault_of(await chat.start("refund"))
        assert await said(chat, "assistant") == ["[This turn failed before I answered.]"]


async def test_a_cancelled_turn_keeps_its_refund_and_its_doubt(client, chat, desk):
    desk.held.add("ship")
    async with Worker(client, desk.nodes()):
        handle, last = await chat.start("refund+ship"), await chat.start("b")
        await desk.hold.reached()
        await eventually(lambda: desk.runs["refund"])
        await handle.cancel()
        assert await output_of(last) == "refund+ship|b"
    assert results_in(desk.asked[-1]) == ["refund done", IN_DOUBT]
    assert desk.asked[-1].messages[-2].content == "[This turn was cancelled before I answered.]"


async def test_a_turn_cancelled_as_its_model_writes_keeps_its_refund(client, chat, desk):
    desk.held.add("desk")
    async with Worker(client, desk.nodes()):
        handle = await chat.start("refund")
        await desk.hold.reached()
        await handle.cancel()
        await fault_of(handle)
        assert await said(chat, "tool") == ["refund done"]


async def test_a_call_that_nobody_approved_is_known_not_to_have_run(client, chat, desk):
    async with Worker(client, desk.nodes(permission=Interactive())):
        handle = await chat.start("refund")
        await pending(client)
        await handle.cancel()
        await fault_of(handle)
        assert await said(chat, "tool") == ["This call was not run: the turn ended first."]


async def test_a_turn_that_is_cancelled_as_it_waits_is_skipped(client, chat, desk):
    desk.held.add("ship")
    async with Worker(client, desk.nodes()):
        _, waiting, last = [await chat.start(prompt) for prompt in ("ship", "b", "c")]
        await desk.hold.reached()
        await waiting.cancel()
        assert (await fault_of(waiting)).error_type == FaultTypes.RUN_CANCELLED
        desk.hold.release()
        assert await output_of(last) == "ship|c"


async def test_a_peer_that_fails_or_is_cancelled_leaves_its_refund_too(client, chat, desk):
    async with Worker(client, [*desk.nodes(peers=[Handoff("billing")]), desk.agent("billing")]):
        desk.broken.add("ship")
        await fault_of(await chat.start(">billing then refund+ship"))
        desk.held.add("ship")
        handle = await chat.start(">billing then refund, ship")
        await desk.hold.reached()
        await handle.cancel()
        await chat.execute("c", timeout=30)
        results = [text for text in await said(chat, "tool") if "taken over" not in text]
        assert results == ["refund done", "ValueError: ship is down.", "refund done", IN_DOUBT]


@in_virtual_time
async def test_a_cancel_frees_the_conversation_though_a_tool_is_down():
    desk = Desk()
    async with Link(MemoryBroker(virtual_now)).client() as client:
        chat = client.agent("desk").conversation("ada")
        async with Worker(client, [desk.agent("desk")]):
            handle = await chat.start("refund")
            await eventually(lambda: records_in(client, "tool.refund.input"))
            await handle.cancel()
            assert (await chat.execute("b", timeout=15)).output == "refund|b"
            assert results_in(desk.asked[-1]) == [IN_DOUBT]
            await asyncio.sleep(600)
            assert await table_keys(client) == {handle.correlation_id}
            async with Worker(client, desk.tools):
                await asyncio.sleep(5)
    assert not desk.runs


@in_virtual_time
async def test_the_next_turn_waits_to_hear_what_a_peer_did_before_the_deadline():
    desk, broker = Desk(), MemoryBroker(virtual_now)
    desk.held.add("ship")
    slow = Link(broker)
    async with Link(broker).client() as client, slow.client() as far:
        chat = client.agent("desk").conversation("ada")
        near = desk.nodes(peers=[Handoff("billing")])
        async with Worker(client, near), Worker(far, [desk.agent("billing")]):
            handle = await chat.start(">billing then refund, ship", deadline=20)
            last = await chat.start("b")
            await desk.hold.reached()
            slow.cut()
            assert (await fault_of(handle)).error_type == FaultTypes.DEADLINE_EXCEEDED
            await asyncio.sleep(1)
            slow.restore()
            await output_of(last)
            assert "refund done" in await said(chat, "tool")


async def test_a_turn_keeps_its_place_while_a_step_waits_to_retry(client, chat, scripted):
    failures = [OSError("Down."), OSError("Down.")]

    @agent_tool(retry=Retry(first_delay=0.01))
    async def look() -> str:
        if failures:
            raise failures.pop()
        return "found"

    agent = scripted("desk", [tool_call("look"), "One.", "Two."], tools=[look])
    async with Worker(client, [agent, look]):
        await chat.send("a")
        await chat.execute("b", timeout=30)
        assert await said(chat) == ["a", "found", "One.", "b", "Two."]

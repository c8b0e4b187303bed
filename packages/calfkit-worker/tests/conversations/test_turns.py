import asyncio

import pytest

from calfkit import (
    Allow,
    Budget,
    FaultTypes,
    Handoff,
    Interactive,
    Messaging,
    RunCompleted,
    Worker,
)
from calfkit.models import ReturnCall
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import DEAD_HEADER, Cause, Origin, read_dead_letters, replay
from calfkit_core.faults import ErrorReport
from calfkit_core.formats import wire
from calfkit_core.polling import poll
from harness import eventually
from harness.authoring import node
from harness.control import (
    all_of,
    fault_of,
    hand_off,
    neighbour,
    next_of,
    output_of,
    pending,
    records_in,
)
from harness.nodes.talk import compacted, said

INPUT = "agent.desk.private.input"


async def test_each_turn_sees_the_earlier_ones_of_its_own_conversation(client, chat, desk):
    async with Worker(client, desk.nodes()):
        assert await said(chat) == []
        await chat.execute("a")
        assert (await client.agent("desk").conversation("bob").execute("x")).output == "x"
        assert (await client.agent("desk").execute("y")).output == "y"
        result = await chat.execute("b")
        assert result.output == "a|b"
        assert [m.content for m in result.message_history.to_messages()] == ["b", "a|b"]
        assert await said(chat) == ["a", "a", "b", "a|b"]


async def test_turns_that_are_sent_at_once_keep_their_order(client, chat, desk):
    prompts = ["refund", "b", "ship", "d", "e"]
    handles = await asyncio.gather(*map(chat.start, prompts))
    async with Worker(client, desk.nodes()):
        outputs = [await output_of(handle) for handle in handles]
    assert outputs == ["|".join(prompts[: n + 1]) for n in range(5)]


async def test_a_small_turn_does_not_pass_one_that_was_sent_in_pieces(client, chat, scripted):
    await chat.send("a" * 6_000_000)
    last = await chat.start("b")
    async with Worker(client, [scripted("desk", lambda request: str(len(request.messages)))]):
        assert await output_of(last) == "3"
        assert list(map(len, await said(chat, "user"))) == [6_000_000, 1]


async def test_a_turn_that_waits_for_a_person_holds_up_only_its_conversation(client, chat, desk):
    async with Worker(client, desk.nodes(permission=Interactive())):
        await chat.execute("a")
        await chat.send("refund")
        last = await chat.start("c")
        [approval] = await pending(client)
        assert (await client.agent("desk").conversation("bob").execute("x")).output == "x"
        assert await said(chat) == ["a", "a"]
        await client.approvals.resolve(approval.id, Allow())
        assert await output_of(last) == "a|refund|c"


async def test_turns_from_two_clients_keep_their_order_through_crashes(client, desk, doomed):
    names, turns = [f"user-{n}" for n in range(6)], [f"ship, {n}" for n in range(6)]
    async with neighbour(client) as other:
        for number, prompt in enumerate(turns):
            gateway = (client, other)[number % 2].agent("desk")
            last = [await gateway.conversation(name).start(prompt) for name in names]
        async with Worker(client, desk.tools):
            for asked in (3, 14, 25, 40):
                async with doomed([desk.agent("desk")]), asyncio.timeout(30):
                    await poll(lambda n=asked: len(desk.asked) >= n, every=0)
            async with Worker(client, [desk.agent("desk")]), Worker(other, [desk.agent("desk")]):
                assert {await output_of(handle) for handle in last} == {"|".join(turns)}
                for name in names:
                    answers = await said(client.agent("desk").conversation(name), "assistant")
                    assert answers == ["|".join(turns[: n + 1]) for n in range(len(turns))]


async def test_more_partitions_move_no_conversation(broker, client, desk):
    names = [f"user-{n}" for n in range(8)]
    async with Worker(client, desk.nodes()):
        for name in names:
            await client.agent("desk").conversation(name).execute("a")
    broker.add_partitions(INPUT, 7)
    async with Worker(client, desk.nodes()), neighbour(client) as newcomer:
        for name in names:
            assert (await newcomer.agent("desk").conversation(name).execute("b")).output == "a|b"


async def test_a_client_records_the_count_again_if_the_table_is_deleted(broker, client, desk):
    names = [f"user-{n}" for n in range(8)]
    async with Worker(client, desk.nodes()):
        for name in names:
            await client.agent("desk").conversation(name).execute("a")
    broker.add_partitions(INPUT, 7)
    broker.delete("calf.conversations")
    async with Worker(client, desk.nodes()), neighbour(client) as newcomer:
        await client.agent("desk").conversation("other").execute("x")
        for name in names:
            assert (await newcomer.agent("desk").conversation(name).execute("b")).output == "a|b"


async def test_a_replayed_turn_goes_to_its_conversation(broker, client, chat, desk):
    transport = connection_of(client).transport
    async with Worker(client, desk.nodes()):
        await chat.execute("a")
    for n in range(4):
        await chat.send(f"b{n}")
    # What a worker of the last release does with a turn.
    for record in (await records_in(client, INPUT))[1:]:
        report = ErrorReport(error_type=FaultTypes.DELIVERY_UNDECODABLE)
        cause = Cause(node="desk", report=report, origin=Origin.at(record), replay_to=INPUT)
        headers = [(DEAD_HEADER, cause.encode())]
        await transport.send("calf.deadletters", record.key, record.value, headers=headers)
        broker.expire((INPUT, record.partition))
    for letter in await read_dead_letters(transport):
        await replay(transport, letter)
    assert len({record.partition for record in await records_in(client, INPUT)}) == 1


async def test_a_handoffs_answer_joins_the_conversation(client, chat, desk):
    billing = desk.agent("billing", peers=[Handoff("legal")])
    async with Worker(client, [*desk.nodes(peers=[Handoff("billing")]), billing]):
        await chat.execute("a")
        handle = await chat.start(">billing then refund", progress=True)
        result = await handle.result(timeout=30)
        assert (result.emitter_node_id, result.output) == ("billing", "a|>billing then refund")
        assert "".join(await all_of(handle.text())) == result.output
        assert (await chat.execute("c")).emitter_node_id == "desk"
        assert "[refund returned to billing] refund done" in [
            message.content for message in desk.asked[-1].messages
        ]
        assert (await said(chat, "user")) == ["a", ">billing then refund", "c"]


async def test_a_turn_may_be_handed_back_to_the_agent_that_keeps_it(client, chat, scripted):
    desk = scripted("desk", [hand_off("billing"), "Back.", "Again."], peers=[Handoff("billing")])
    billing = scripted("billing", [hand_off("desk")], peers=[Handoff("desk")])
    async with Worker(client, [desk, billing]):
        assert (await chat.execute("a", timeout=30)).output == "Back."
        await chat.execute("b", timeout=30)
        assert await said(chat, "assistant") == ["Back.", "Again."]


async def test_a_handoff_gets_what_is_left_of_the_budget(client, chat, desk):
    async with Worker(client, [*desk.nodes(peers=[Handoff("billing")]), desk.agent("billing")]):
        prompt = ">billing then ship"
        assert await output_of(await chat.start(prompt, budget=Budget(max_turns=3)))
        report = await fault_of(await chat.start(prompt, budget=Budget(max_turns=2)))
        assert report.error_type == FaultTypes.BUDGET_EXCEEDED


async def test_a_consulted_peer_sees_only_its_message(client, chat, desk):
    async with Worker(client, [*desk.nodes(peers=[Messaging("legal")]), desk.agent("legal")]):
        await chat.execute("a")
        assert (await chat.execute("?legal")).output == "a|?legal"
        assert await said(chat, "tool") == ["[desk] Over to you."]


async def test_metadata_carries_on_and_instructions_do_not(client, chat, desk):
    def count(ctx):
        ctx.state.metadata = (ctx.state.metadata or 0) + 1

    for turns in (1, 2):
        async with Worker(client, desk.nodes(before_node=count)):
            instructions = "Be brief." if turns == 1 else None
            assert (await chat.execute("a", temp_instructions=instructions)).metadata == turns
    assert ["Be brief." in request.instructions for request in desk.asked] == [True, False]


async def test_a_seam_that_trims_the_history_frees_its_space(broker, client, chat, desk):
    def trim(ctx):
        del ctx.state.message_history[:-3]

    async with Worker(client, desk.nodes(before_node=trim)):
        for prompt in ("first", "b", "c", "d"):
            await chat.execute(prompt)
        await eventually(lambda: b"first" not in compacted(broker))
    async with Worker(client, desk.nodes()):
        assert await said(chat) == ["c", "b|c", "d", "c|d"]


async def test_a_custom_node_keeps_conversations_too(client, chat):
    def run(ctx):
        return ReturnCall(ctx.state, len(ctx.state.message_history))

    async with Worker(client, [node("desk", run)]):
        assert [(await chat.execute("a")).output for _ in range(3)] == ["1", "2", "3"]


async def test_a_late_turn_writes_no_more_than_an_early_one(broker, client, chat, scripted):
    def written():
        return sum(len(r.value or b"") for log in broker.logs.values() for r in log.records)

    async with Worker(client, [scripted("desk", lambda request: "Noted. " * 100)]):
        totals = []
        for _ in range(4):
            totals.append(written())
            for _ in range(10):
                await chat.execute("More. " * 100)
        assert written() - totals[3] < 1.1 * (totals[2] - totals[1])


async def test_a_repeated_turn_is_taken_once(client, chat, desk):
    async with Worker(client, desk.nodes()):
        for _ in range(2):
            assert (await chat.execute("a", correlation_id="message-1")).output == "a"
        assert await said(chat, "user") == ["a"]


async def test_reading_and_erasing_are_no_runs_to_a_watcher(client, chat, desk):
    async with Worker(client, desk.nodes()), client.events(terminal_only=True) as events:
        await chat.history()
        await chat.erase()
        run = await chat.send("a")
        assert await next_of(events) == RunCompleted(
            output="a", correlation_id=run.correlation_id, agent="desk"
        )


async def test_only_what_an_old_worker_would_misread_is_version_2(broker, client, chat, desk):
    async with Worker(client, [*desk.nodes(peers=[Handoff("billing")]), desk.agent("billing")]):
        await chat.execute(">billing then ship")
    versions = {
        topic: {wire.decode(record.value).v for record in await records_in(client, topic)}
        for topic in (INPUT, "agent.billing.private.input", "tool.ship.input")
    }
    assert list(versions.values()) == [{2}, {1}, {1}]
    assert b'{"v":2,"kind":"turn"' in compacted(broker)


@pytest.mark.parametrize("bad", ["", "a\nb", "x" * 257, 42, None])
async def test_a_bad_id_is_refused(client, bad):
    with pytest.raises(ValueError, match="not a valid conversation id"):
        client.agent("desk").conversation(bad)


async def test_misuse_says_what_to_do(client, chat, desk):
    with pytest.raises(TypeError, match="keeps its own history"):
        await chat.send("a", message_history=[])
    with pytest.raises(ValueError, match="its name"):
        client.agent(topic="orders").conversation("ada")
    with pytest.raises(ValueError, match="keep_conversations must be a positive number"):
        desk.agent("desk", keep_conversations=0)

import pytest

from calfkit import FaultTypes, Handoff, RunNotResumableError, Worker
from harness import eventually
from harness.control import fault_of, output_of
from harness.nodes.talk import compacted, said


async def failed(chat, prompt):
    await fault_of(handle := await chat.start(prompt))
    return handle.correlation_id


async def test_turns_are_listed_with_their_conversation_and_reads_are_not(client, chat, desk):
    desk.held.add("ship")
    async with Worker(client, desk.nodes()):
        await chat.erase()
        await chat.history()
        await client.agent("desk").execute("a")
        await chat.send("ship")
        await chat.send("b")

        async def listed():
            return {(run.conversation, run.waiting_for) for run in await client.runs.list()} == {
                (None, ()),
                ("ada", ("tool ship",)),
                ("ada", ("its turn at desk",)),
            }

        await eventually(listed)
        assert len(await client.runs.list()) == 3
        desk.hold.release()


@pytest.mark.parametrize("prompt", ["refund+ship", ">billing then refund+ship"])
async def test_a_resumed_turn_replaces_what_its_failure_left(client, chat, desk, doomed, prompt):
    nodes = [*desk.nodes(peers=[Handoff("billing")]), desk.agent("billing")]
    desk.broken.add("ship")
    async with doomed(nodes):
        await chat.execute("a")
        run = await failed(chat, prompt)
    desk.broken.clear()
    desk.held.add("ship")
    async with Worker(client, nodes):
        resumed, later = await client.runs.resume(run), await chat.start("c")
        await desk.hold.reached()
        desk.hold.release()
        assert [await output_of(resumed), await output_of(later)] == [
            f"a|{prompt}",
            f"a|{prompt}|c",
        ]
    async with Worker(client, nodes):
        assert await said(chat, "assistant") == ["a", f"a|{prompt}", f"a|{prompt}|c"]
        assert (await said(chat, "tool"))[-2:] == ["refund done", "ship done"]
    assert desk.runs == {"refund": 1, "ship": 1}


async def test_a_turn_that_made_calls_is_not_resumed_behind_a_later_one(client, chat, desk):
    desk.broken.add("refund")
    async with Worker(client, desk.nodes()):
        run = await failed(chat, "refund")
        desk.broken.clear()
        desk.held.add("refund")
        later = await chat.start("refund")
        await desk.hold.reached()
        report = await fault_of(await client.runs.resume(run))
        assert report.error_type == FaultTypes.RUN_NOT_RESUMABLE
        desk.hold.release()
        await output_of(later)
        with pytest.raises(RunNotResumableError, match="has gone on"):
            await client.runs.resume(run)
    assert desk.runs == {"refund": 1}


async def test_turns_that_an_outage_failed_can_all_be_resumed(client, chat, desk):
    desk.broken.add("desk")
    async with Worker(client, desk.nodes()):
        runs = [await failed(chat, prompt) for prompt in ("refund", "b", "c")]
        desk.broken.clear()
        handles = [await client.runs.resume(run) for run in runs[:2]]
        await chat.execute("d")
        handles.append(await client.runs.resume(runs[2]))
        assert [await output_of(handle) for handle in handles] == [
            "refund",
            "refund|b",
            "refund|b|d|c",
        ]


async def test_an_erased_run_is_listed_without_its_words_and_not_resumed(client, chat, desk):
    desk.broken.add("ship")
    async with Worker(client, desk.nodes()):
        run = await failed(chat, "ship")
        await eventually(lambda: client.runs.list(status="failed"))
        assert (await client.runs.get(run)).error_message == "ship is down."
        await chat.erase()
        [listed] = await client.runs.list(status="failed")
        assert listed == await client.runs.get(run) and listed.error_message is None
        with pytest.raises(RunNotResumableError, match="has been erased"):
            await client.runs.resume(run)


async def test_an_erase_cancels_a_turn_that_waits_out_its_delay(broker, client, chat, desk):
    async with Worker(client, desk.nodes()):
        delayed = await chat.start("IBAN-4711", delay=3600)
        assert (await chat.execute("a")).output == "a"
        await chat.erase(timeout=30)
        assert (await fault_of(delayed)).error_type == FaultTypes.RUN_CANCELLED
        assert b"IBAN-4711" not in compacted(broker)

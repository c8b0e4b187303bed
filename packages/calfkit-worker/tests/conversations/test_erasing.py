import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from calfkit import Allow, FaultTypes, Handoff, Interactive, Worker
from calfkit_worker.services.indexer import Indexer
from calfkit_worker.testing.broker import MemoryBroker
from harness import eventually
from harness.control import all_of, fault_of, neighbour, output_of, pending, records_in
from harness.nodes.talk import Desk, compacted, said
from harness.virtual_time import Link, in_virtual_time, virtual_now

SECRET = "IBAN-4711"


async def test_an_erased_conversation_starts_afresh_and_spares_the_others(client, chat, desk):
    other = client.agent("desk").conversation("bob")
    async with Worker(client, desk.nodes()):
        await chat.erase()
        await other.execute("x")
        await chat.execute("a")
        await chat.erase()
        assert await said(chat) == []
        assert (await chat.execute("b")).output == "b"
        assert await said(other, "user") == ["x"]


async def test_an_erase_takes_its_place_among_the_turns(client, chat, desk):
    async with Worker(client, desk.nodes(permission=Interactive())):
        await chat.send("refund")
        last = await chat.start("b")
        erasing = asyncio.create_task(chat.erase())
        await asyncio.sleep(0)
        after = await chat.start("c")
        await client.approvals.resolve((await pending(client))[0].id, Allow())
        assert [await output_of(last), await output_of(after)] == ["refund|b", "c"]
        await erasing


@pytest.mark.parametrize("options", [{"delay": 3600}, {"deadline": 1}], ids=["early", "late"])
async def test_an_erase_covers_a_turn_that_is_read_together_with_it(
    broker, client, chat, desk, options
):
    async with Worker(client, desk.nodes()):
        await chat.execute("a")
    await chat.send(SECRET, **options)
    erasing = asyncio.create_task(chat.erase())
    await broker.clock.advance(2, 0.1)
    async with Worker(client, desk.nodes()):
        await erasing
        await broker.clock.advance(3600, 1)
        assert await said(chat) == []
        await eventually(lambda: SECRET.encode() not in compacted(broker), 5)


async def test_a_turn_that_fails_behind_an_erase_goes_with_the_next(
    broker, client, chat, desk, hold, monkeypatch
):
    async def erase_slowly(indexer, note):
        await hold(None)
        await erase(indexer, note)

    erase = Indexer.erase
    monkeypatch.setattr(Indexer, "erase", erase_slowly)
    async with Worker(client, desk.nodes()):
        await chat.execute("a")
        erasing = asyncio.create_task(chat.erase())
        await hold.reached()
        late = await fault_of(await chat.start(SECRET, deadline=0.3))
        assert late.error_type == FaultTypes.DEADLINE_EXCEEDED
        hold.release()
        await erasing
        await chat.erase()
        await eventually(lambda: SECRET.encode() not in compacted(broker), 5)


async def test_no_journal_keeps_the_text_and_a_crash_does_not_bring_it_back(
    broker, client, chat, desk, doomed
):
    nodes = [*desk.nodes(peers=[Handoff("billing")]), desk.agent("billing")]
    desk.broken.add("ship")
    async with doomed(nodes):
        await chat.execute(SECRET)
        await fault_of(await chat.start(f"refund+ship, {SECRET}"))
        await fault_of(await chat.start(">billing then ship"))
        assert SECRET.encode() in compacted(broker, "calf.journal.billing")
        await chat.erase()
        assert SECRET.encode() not in compacted(broker, "calf.journal.desk")
    async with Worker(client, nodes):
        assert await said(chat) == []
        await eventually(lambda: SECRET.encode() not in compacted(broker))


async def test_a_crash_at_any_point_of_an_erase_leaves_it_whole(broker, client, chat, desk):
    desk.broken.add("ship")
    async with Worker(client, desk.nodes()):
        await chat.execute(SECRET)
        await fault_of(await chat.start(f"ship, {SECRET}"))
    [log] = [g for p, g in broker.logs.items() if SECRET.encode() in bytes_of(p, g)]
    async with Worker(client, desk.nodes()):
        start = log.end
        await chat.erase()
    written = list(log.records)
    assert log.end - start > 5
    for end in range(start, log.end):
        log.records[:], log.end = [record for record in written if record.offset < end], end
        async with Worker(client, [desk.agent("desk")]):
            assert (await chat.execute("b")).output.startswith("b")
            await eventually(lambda: SECRET.encode() not in compacted(broker), 5)
        for place, inputs in broker.logs.items():
            if place.topic == "agent.desk.private.input":
                inputs.records[:] = [r for r in inputs.records if b'"content":"b"' not in r.value]


async def test_a_write_that_lands_again_after_an_erase_does_not_undo_it(broker, client, chat, desk):
    async with Worker(client, desk.nodes()):
        await chat.execute(SECRET)
        await chat.erase()
    for place, log in broker.logs.items():
        for record in [r for r in log.records if b'"kind":"turn"' in (r.value or b"")]:
            broker.append(place, record.key, record.value)
    assert SECRET.encode() in compacted(broker)
    async with Worker(client, desk.nodes()):
        assert await said(chat) == []
        await eventually(lambda: SECRET.encode() not in compacted(broker))


def bytes_of(place, log):
    is_journal = place.topic.startswith("calf.journal.")
    return b"".join(record.value or b"" for record in log.records) if is_journal else b""


def nameless_files():
    held = b""
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "etilqs" in os.readlink(path):  # What SQLite calls them.
                held += path.read_bytes()
    return held


@pytest.mark.skipif(sys.platform != "linux", reason="It finds open files through /proc.")
async def test_the_workers_disk_keeps_none_of_the_text(client, scripted):
    chats = [client.agent("desk").conversation(f"user-{n}") for n in range(12)]
    async with Worker(client, [scripted("desk", lambda request: "Noted.")]):
        for size in (3, 40_000, 30, 200):
            for number, chat in enumerate(chats):
                await chat.send(f"{SECRET}-{number % 2} " * size)
        await asyncio.gather(*(chat.execute("Bye.") for chat in chats))
        assert f"{SECRET}-0".encode() in nameless_files()
        for chat in chats[::2]:
            await chat.erase()
        held = nameless_files()
    assert (f"{SECRET}-0".encode() in held, f"{SECRET}-1".encode() in held) == (False, True)


@pytest.mark.parametrize("inbox", ["support.inbox", None])
async def test_an_erased_turn_cannot_be_attached_to_or_repeated(client, desk, inbox):
    async with Worker(client, desk.nodes()), neighbour(client, inbox_topic=inbox) as caller:
        chat = caller.agent("desk").conversation("ada")
        await chat.execute(f"refund, {SECRET}", correlation_id="turn-1")
        await client.agent("desk").conversation("ada").erase()
        attached = await caller.attach("turn-1")
        [ending] = await all_of(attached.stream())
        assert ending.report.error_type == FaultTypes.RUN_ERASED
        again = await chat.start(f"refund, {SECRET}", correlation_id="turn-1")
        assert (await fault_of(again)).error_type == FaultTypes.RUN_DUPLICATE
        assert desk.runs == {"refund": 1}


@in_virtual_time
async def test_a_conversation_is_erased_some_time_after_its_last_turn():
    desk, broker = Desk(), MemoryBroker(virtual_now)
    async with Link(broker).client() as client:
        chat = client.agent("desk").conversation("ada")
        async with Worker(client, desk.nodes(keep_conversations=200)):
            for _ in range(3):
                await chat.execute(SECRET)
                await asyncio.sleep(150)
            assert len(await said(chat, "user")) == 3
            await asyncio.sleep(51)
            assert await said(chat) == []
            await asyncio.sleep(60)
            assert SECRET.encode() not in compacted(broker)
            await chat.execute("a")
        await asyncio.sleep(201)
        late = await chat.start("b")
        async with Worker(client, desk.nodes(keep_conversations=200)):
            assert await output_of(late) == "b"


@in_virtual_time
async def test_a_conversation_does_not_expire_under_a_turn():
    desk = Desk()
    desk.held.add("ship")
    async with Link(MemoryBroker(virtual_now)).client() as client:
        chat = client.agent("desk").conversation("ada")
        async with Worker(client, desk.nodes(keep_conversations=100)):
            await chat.execute("a")
            handle = await chat.start("ship")
            await asyncio.sleep(300)
            desk.hold.release()
            assert await output_of(handle) == "a|ship"


@in_virtual_time
async def test_an_idle_journal_is_written_once_more_so_that_kafka_compacts_it():
    desk, broker = Desk(), MemoryBroker(virtual_now)

    def last_write():
        logs = [log for place, log in broker.logs.items() if place.topic == "calf.journal.desk"]
        return max(logs, key=lambda log: log.end).records[-1].timestamp / 1000

    async with Link(broker).client() as client, Worker(client, [desk.agent("desk")]):
        chat = client.agent("desk").conversation("ada")
        await chat.execute("a")
        await chat.erase()
        erased_at = virtual_now()
        await asyncio.sleep(2000)
        segment_seconds = int(broker.specs["calf.journal.desk"].configs["segment.ms"]) / 1000
        assert segment_seconds < last_write() - erased_at < 1000


@in_virtual_time
async def test_an_erase_does_not_take_back_a_cancel():
    desk = Desk()
    async with Link(MemoryBroker(virtual_now)).client() as client:
        chat = client.agent("desk").conversation("ada")
        agents = [desk.agent("desk", peers=[Handoff("billing")]), desk.agent("billing")]
        async with Worker(client, agents):
            handle = await chat.start(">billing then refund")
            await eventually(lambda: records_in(client, "tool.refund.input"))
            await handle.cancel()
            await chat.erase()
            async with Worker(client, desk.tools):
                await asyncio.sleep(5)
    assert not desk.runs

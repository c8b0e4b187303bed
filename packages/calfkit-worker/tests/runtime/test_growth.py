import asyncio
import gc
import weakref
from collections import deque
from types import ModuleType

import pytest

from calfkit import Allow, Deny, Interactive, Worker
from calfkit_client.inbox import broadcast
from calfkit_worker.store import marks
from harness import eventually
from harness.control import pending, tables_empty

pytestmark = pytest.mark.usefixtures("own_heap")

JOURNALS = ["calf.journal.desk", "calf.journal.tool.pay"]


@pytest.fixture
def remember(monkeypatch):
    """Sets how many finished runs the worker and the client recognise."""

    def remember(count):
        monkeypatch.setattr(marks, "WINDOWS", marks.Windows(3600, 0, 0, 0, latest=count, slack=0))
        monkeypatch.setattr(marks.Marks, "_window", lambda self, mark: -1)
        monkeypatch.setattr(broadcast, "_REMEMBERED_REPLIES", count)

    return remember


async def run_many(client, count):
    for _ in range(count // 10):
        await asyncio.gather(*(client.agent("desk").execute("Pay.") for _ in range(10)))


def heap_size():
    """Count objects and the items of containers, which unlike bytes no cache or pool blurs."""
    gc.collect()
    objects = gc.get_objects()
    # On early 3.12, the asyncio module's referents include freed objects.
    holders = [each for each in objects if type(each) is not ModuleType]
    containers = {id(each): each for each in gc.get_referents(*holders) if type(each) is dict}
    containers |= {id(each): each for each in objects if type(each) in (dict, list, set, deque)}
    # SQLite lists a weak reference to each cursor, and drops the dead ones only now and then.
    dead = sum(type(each) is weakref.ref and each() is None for each in objects)
    return len(objects) + sum(map(len, containers.values())) - 2 * dead


@pytest.mark.parametrize("leaks", [False, True])
async def test_finished_runs_leave_nothing_in_memory(broker, client, desk, keys, remember, leaks):
    async def size_after(count):
        await run_many(client, count)
        await eventually(lambda: not any(log.records[-1].value for log in journals))
        if not leaks:  # One string for each run is enough to show.
            keys.clear()
        for log in broker.logs.values():
            log.records.clear()
        return heap_size()

    remember(10)
    async with Worker(client, desk(), max_workers=10):
        journals = [broker.logs[topic, 0] for topic in JOURNALS]
        before = await size_after(30)
        await size_after(150)
        await eventually(lambda: (heap_size() - before >= 120) == leaks)


async def test_finished_runs_leave_only_a_windows_worth_of_marks(client, desk, live, remember):
    remember(10)
    async with Worker(client, desk(receipt="x" * 2000), max_workers=10):
        await run_many(client, 60)
        claim_seal_and_progress = 3
        for topic in JOURNALS:
            await eventually(lambda t=topic: len(live(t)) == 10 + claim_seal_and_progress)
            assert sum(map(len, live(topic).values())) < 4000


async def test_restarts_add_nothing_to_a_journal(client, desk, live):
    for _ in range(5):
        async with Worker(client, desk()):
            await client.agent("desk").execute("Pay.", correlation_id="once")
    async with Worker(client, desk()):
        await eventually(lambda: len(live("calf.journal.desk")) == 4)


async def test_a_journal_grows_in_step_with_the_conversation(broker, client, desk):
    def written():
        return sum(len(r.value or b"") for r in broker.logs["calf.journal.desk", 0].records)

    costs = []
    for rounds in (10, 40):
        async with Worker(client, desk(rounds, receipt="x" * 2000)):
            before = written()
            await client.agent("desk").execute("Pay.")
            costs.append((written() - before) / rounds)
    assert costs[1] < costs[0] * 1.1
    assert costs[1] < 2 * 2000


async def test_approvals_and_cancels_leave_nothing_behind(broker, client, desk, keys, remember):
    async def size_after(rounds):
        for _ in range(rounds):
            handles = [await client.agent("desk").start("Pay.") for _ in range(9)]
            for number, approval in enumerate(await pending(client, 9)):
                if decision := [Allow(), Deny("No."), None][number % 3]:
                    await client.approvals.resolve(approval.id, decision)
                else:
                    await client.cancel(approval.correlation_id)
            await asyncio.gather(*(h.result(timeout=30) for h in handles), return_exceptions=True)
            await handles[0].cancel()  # Too late.
        assert len(keys) == 3 * rounds
        await tables_empty(client)
        await eventually(lambda: not any(log.records[-1].value for log in journals))
        keys.clear()
        for log in broker.logs.values():
            log.records.clear()
        return heap_size()

    remember(10)
    async with Worker(client, desk(permission=Interactive()), max_workers=10):
        journals = [broker.logs[topic, 0] for topic in JOURNALS]
        before = await size_after(5)
        await size_after(30)
        await eventually(lambda: heap_size() - before < 90)  # One object for each cancelled run.

import asyncio
import json
import random
import time

import pytest

from calfkit import MeshUnavailableError, StatelessAgent, agent_tool
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from calfkit_client.broker.ranges import RangeReader
from calfkit_client.client import connection_of
from calfkit_client.index import cache, reader
from calfkit_client.index.glance import Glance
from calfkit_client.index.search import RunFilter, cursor_after
from calfkit_core.formats.topics import RUN_STEPS, RUNS
from harness.control import neighbour, produce


async def pages(client, size, **filters):
    index, found, cursor = connection_of(client).index, [], None
    while page := await index.find(RunFilter(**filters), size, cursor):
        found.append([run.last.correlation_id for run in page])
        cursor = cursor_after(page[-1])
    return found


async def test_a_cursor_gives_each_run_once_even_if_many_began_at_one_time(desk, broker_of, skip):
    async with MemoryMesh(desk()) as client:
        now = broker_of(client).now()
        broker_of(client).now = lambda: now
        for age in "old", "mid", "new":
            skip(client, 4000)
            for n in range(3):
                await client.agent("desk").execute("Hello", correlation_id=f"{age}-{n}")
        expected = [f"{age}-{n}" for age in ("new", "mid", "old") for n in (2, 1, 0)]
        async with neighbour(client) as cold:
            assert await pages(cold, 2) == [expected[n : n + 2] for n in range(0, 9, 2)]
        assert await pages(client, 9, since=now + 7000, until=now + 9000) == [expected[3:6]]


async def test_runs_are_found_by_conversation_and_by_the_start_of_their_id(desk):
    async with MemoryMesh(desk()) as client:
        for run, chat in ("a%1", "one"), ("ab", "one"), ("a%é", "two"), ("A%3", "two"):
            await client.agent("desk").conversation(chat).execute("Hello", correlation_id=run)
        assert await pages(client, 9, id_prefixes=("a%",)) == [["a%é", "a%1"]]
        assert await pages(client, 9, conversations=("two",)) == [["A%3", "a%é"]]
        assert await pages(client, 9, conversations=("one",), id_prefixes=("ab", "A")) == [["ab"]]


@pytest.mark.parametrize("cursor", ["", "é", "W10", "not one", "WyJOYU4iLCJhIiwiYSIsImEiXQ"])
async def test_a_cursor_that_no_page_gave_is_refused(desk, cursor):
    async with MemoryMesh(desk()) as client:
        with pytest.raises(ValueError, match="is no cursor"):
            await connection_of(client).index.find(RunFilter(), 1, cursor)


async def test_a_count_reads_back_in_strides_and_lets_other_questions_in(desk, monkeypatch):
    monkeypatch.setattr(reader, "_STRIDE", 2)
    async with MemoryMesh(desk()) as client:
        for number in range(9):
            await client.agent("desk").execute("Hello", correlation_id=f"run-{number}")
        async with neighbour(client) as cold:
            index, counted = connection_of(cold).index, []
            counting = asyncio.create_task(index.count(RunFilter(), counted.extend))
            await asyncio.sleep(0)
            assert await index.find(RunFilter(status="failed", since=time.time() + 3600), 1) == []
            assert not counted
            await counting
    assert [status for _, status, *_ in counted] == ["completed"] * 9


async def write_row(client, run, began, status=None):
    start = {"agent": "desk", "frame_id": run, "at": began}
    row = {"correlation_id": run, "start": start, "node": "desk", "kind": "agent", "partition": 0}
    row |= {
        "frame_id": run,
        "step": int(bool(status)),
        "timing": {"arrived": began, "began": began},
    }
    row |= {"end": {"status": status}} if status else {}
    value = json.dumps(row, separators=(",", ":")).encode()
    await produce(client, RUNS if status else RUN_STEPS, value, run.encode())


async def test_the_newest_page_of_a_burst_parses_little_more_than_itself(desk, monkeypatch):
    parsed, glance_at = [], Glance.at
    monkeypatch.setattr(cache, "BATCH", 5)
    monkeypatch.setattr(Glance, "at", lambda value: parsed.append(value) or glance_at(value))
    async with MemoryMesh(desk()) as client:
        began = time.time() - 1
        for n in range(100):
            await write_row(client, f"run-{n}", began + n / 1000)
            await write_row(client, f"run-{n}", began + n / 1000, "completed")
        newest = await client.runs.list(limit=3)
    assert [run.correlation_id for run in newest] == ["run-99", "run-98", "run-97"]
    assert len(parsed) <= 20


@pytest.mark.parametrize("seed", range(4))
async def test_pages_are_exact_in_whatever_order_the_rows_were_written(desk, monkeypatch, seed):
    monkeypatch.setattr(cache, "BATCH", 3)
    chance, now = random.Random(seed), time.time()
    ends = [None, "completed", "completed", "failed"]
    runs = [(now - chance.randrange(20), f"run-{n}", chance.choice(ends)) for n in range(40)]
    rows = [(run, at, end) for at, run, status in runs for end in dict.fromkeys([None, status])]
    async with MemoryMesh(desk()) as client:
        for row in chance.sample(rows, len(rows)):
            await write_row(client, *row)
        newest = [(run, end or "running") for _, run, end in sorted(runs, reverse=True)]
        for status in None, "completed", "failed", "running":
            expected = [(run, its) for run, its in newest if status in (None, its)]
            async with neighbour(client) as cold:
                first = await cold.runs.list(status=status, limit=4)
                assert [(run.correlation_id, run.status) for run in first] == expected[:4]
                paged = [run for page in await pages(cold, 4, status=status) for run in page]
                assert paged == [run for run, _ in expected]


async def test_read_of_the_index_that_is_cut_off_counts_no_call_twice(monkeypatch):
    @agent_tool
    def ping() -> str:
        return "Pong."

    async def cut_off_at_its_end(reader, *arguments):
        await read(reader, *arguments)
        raise TimeoutError

    model, read = ScriptedModel([tool_call("ping"), "Done."]), RangeReader.read
    async with MemoryMesh(StatelessAgent("desk", model_client=model, tools=[ping]), ping) as client:
        index = connection_of(client).index
        await client.agent("desk").execute("Go")
        await client.runs.list(status="completed")
        with monkeypatch.context() as patch:
            patch.setattr(RangeReader, "read", cut_off_at_its_end)
            for _ in range(2):
                with pytest.raises(MeshUnavailableError):
                    await index.calls(0)
        assert list((await index.calls(0)).values()) == [1]

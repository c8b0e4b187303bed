import asyncio
import time

import pytest

from calfkit.testing import MemoryMesh
from calfkit_client.client import connection_of
from calfkit_client.index import reader
from calfkit_client.index.search import RunFilter, cursor_after
from harness.control import neighbour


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

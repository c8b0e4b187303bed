"""What happens to a subscribed topic, or to the group that reads it."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from calfkit import FaultTypes, Worker
from calfkit_client.broker.transport import TopicPartition, TopicSpec
from harness.virtual_time import in_virtual_time, within

GROUP = "triage.forward"
FIRST = TopicPartition("tickets", 0)


def numbered(count, word="new"):
    return [f"{word} {n}" for n in range(count)]


@pytest.fixture(autouse=True)
def one_partition(broker):
    broker.create(TopicSpec("tickets", 1, 1, {}))


@pytest.fixture
def serve(connect, triage, sink, file, published):
    """Runs a worker until these tickets, and any that wait, are answered, each exactly once."""

    async def serve(*texts, waiting=(), **options):
        published.clear()
        async with Worker(connect(), [triage, sink], **options):
            expected = sorted([*waiting, *file(*texts)])
            await within(30, lambda: len(published) >= len(expected))
            await asyncio.sleep(10)
        assert sorted(published) == expected

    return serve


CHANGES = {
    "gains partitions": lambda broker: broker.add_partitions("tickets", 4),
    "is made anew": lambda broker: broker.remake("tickets"),
    "has its offsets forgotten": lambda broker: broker.forget_offsets(GROUP),
    "loses its bookmarks": lambda broker: broker.delete("calf.bookmarks"),
}


@pytest.mark.parametrize("earlier", [0, 10])
@pytest.mark.parametrize("change", CHANGES)
@in_virtual_time
async def test_no_record_is_missed_or_repeated_after_a_change_while_the_agent_is_down(
    broker, file, serve, change, earlier
):
    file("before the first start")
    await serve(*numbered(earlier, "old"))
    CHANGES[change](broker)
    await serve(waiting=file(*numbered(40)))


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("change", CHANGES)
@in_virtual_time
async def test_no_record_is_missed_or_repeated_after_a_change_while_the_agent_is_up(
    broker, connect, triage, sink, file, published, change, replicas
):
    async with AsyncExitStack() as stack:
        for _ in range(replicas):
            await stack.enter_async_context(Worker(connect(), [triage, sink]))
        old = file(*numbered(10, "old"))
        await within(30, lambda: len(published) == 10)
        CHANGES[change](broker)
        new = file(*numbered(40))
        await asyncio.sleep(30)
    assert sorted(published) == sorted(old + new)


@in_virtual_time
async def test_bookmarks_that_were_deleted_under_a_worker_are_written_again(
    broker, connect, triage, file, serve
):
    await serve("old")
    async with Worker(connect(), [triage]):
        broker.delete("calf.bookmarks")
        await asyncio.sleep(10)
    broker.forget_offsets(GROUP)
    await serve(waiting=file("new"))


@in_virtual_time
async def test_broker_that_gives_topics_no_ids_comes_back_empty(
    broker, link, triage, sink, file, published, monkeypatch
):
    async def without_ids(topics):
        return {topic: replace(info, id=None) for topic, info in (await describe(topics)).items()}

    describe = link.describe
    monkeypatch.setattr(link, "describe", without_ids)
    async with Worker(link.client(), [triage, sink]):
        old = file(*numbered(10, "old"))
        await asyncio.sleep(7)
        broker.wipe()
        broker.create(TopicSpec("tickets", 1, 1, {}))
        new = file(*numbered(40))
        await within(60, lambda: sorted(published) == sorted(old + new))


@in_virtual_time
async def test_agent_keeps_its_place_under_another_group_id(file, serve):
    await serve("old")
    await serve(waiting=file("new"), group_id="renamed")


@in_virtual_time
async def test_rewound_group_is_told_that_repeats_are_skipped(broker, serve, asked, caplog):
    await serve(*numbered(5, "old"))
    broker.group(GROUP).offsets[FIRST] = 2
    await serve("new")
    assert len(asked) == 6
    assert "'triage.forward' was rewound from offset 5 to 2" in caplog.text
    assert "'triage' skips" in caplog.text


@in_virtual_time
async def test_group_rewound_past_the_agents_first_start_runs_what_it_never_saw(
    broker, file, serve
):
    backlog = file("backlog")
    await serve("old")
    broker.group(GROUP).offsets[FIRST] = 0
    await serve(waiting=backlog)


@in_virtual_time
async def test_group_moved_forward_skips_the_backlog(broker, file, serve):
    await serve("old")
    file("unwanted")
    broker.group(GROUP).offsets[FIRST] = 2
    await serve("new")


@in_virtual_time
async def test_records_that_retention_removed_unread_leave_a_dead_letter(
    broker, file, serve, dead_letters
):
    await serve("old")
    file("lost", "lost too")
    broker.expire(FIRST)
    await serve("new")
    [letter] = await dead_letters()
    assert letter.cause.report.error_type == FaultTypes.DELIVERY_FAILED
    assert "Offsets 1 to 2 in partition 0 of 'tickets'" in letter.cause.report.message


@in_virtual_time
async def test_runs_that_have_failed_do_not_hold_the_topic_back(
    connect, triage, sink, file, published, monkeypatch
):
    monkeypatch.setattr("calfkit_worker.runtime.hosted_node.HostedNode.buffer_size", 4)
    async with Worker(connect(), [triage, sink]):
        file(*["Fail"] * 8)
        await within(30, lambda: len(published) == 8)
        file("Next")
        await within(30, lambda: "Re: Next" in published)


@in_virtual_time
async def test_topic_that_ends_in_a_commit_marker_has_no_lag(broker, connect, triage, file):
    async with Worker(connect(), [triage]):
        file("in a transaction")
        broker.append_marker(FIRST)
        await within(30, lambda: broker.group(GROUP).offsets[FIRST] == 2)


@in_virtual_time
async def test_worker_that_may_not_keep_bookmarks_says_so_and_serves(
    link, triage, sink, file, published
):
    link.forbidden.add("calf.bookmarks")
    file("before the first start")
    async with Worker(link.client(), [triage, sink]) as worker:
        tickets = file("new")
        await within(30, lambda: published == tickets)
        health = worker.health()
    assert health.ready and "'calf.bookmarks'" in health.problems[0]

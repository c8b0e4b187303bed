import asyncio

import pytest

from calfkit import MeshUnavailableError, Worker
from calfkit.exceptions import MissingTopicsError
from calfkit_client.broker.transport import TopicSpec
from harness.virtual_time import in_virtual_time, within


def state(worker):
    health = worker.health()
    return health.live, health.ready


def is_well(worker):
    return state(worker) == (True, True) and not worker.health().problems


def says(worker, *words):
    return any(all(word in problem for word in words) for problem in worker.health().problems)


async def answers(client, count=12):
    runs = [client.agent("desk").execute(f"{n}", timeout=120) for n in range(count)]
    return [result.output for result in await asyncio.gather(*runs)]


RIGHT = [f"Re: {n}" for n in range(12)]


@in_virtual_time
async def test_worker_is_ready_only_between_its_start_and_its_stop(connect, agent, hold):
    worker = Worker(connect(), [agent()])
    assert state(worker) == (True, False) and says(worker, "'desk'", "not started")

    @worker.on_startup
    async def open_slowly(ctx):
        await hold()

    starting = asyncio.create_task(worker.start())
    await hold.reached()
    assert state(worker) == (True, False) and says(worker, "'desk'", "starting")
    hold.release()
    await starting
    assert is_well(worker)
    await worker.stop()
    assert state(worker) == (False, False) and says(worker, "'desk'", "stopped")


@in_virtual_time
async def test_worker_that_could_not_start_gives_the_cause(connect, triage):
    worker = Worker(connect(provisioning=False), [triage])
    with pytest.raises(MissingTopicsError):
        await worker.start()
    assert state(worker) == (False, False) and says(worker, "'triage'", "'tickets'")


@in_virtual_time
async def test_healthy_worker_has_no_problem_and_logs_nothing(
    connect, agent, refund, hold, triage, caplog
):
    nodes = [agent(tools=[refund]), refund, triage]
    async with connect() as client, Worker(connect(), nodes) as worker:
        handle = await client.agent("desk").start("Slow")
        for _ in range(120):
            await asyncio.sleep(1)
            assert is_well(worker)
        hold.release()
        assert (await handle.result()).output == "Re: Slow"
    assert caplog.text == ""


@in_virtual_time
async def test_worker_stays_live_through_an_outage_and_then_serves(link, connect, agent, triage):
    async with connect() as client, Worker(link.client(), [agent(), triage]) as worker:
        link.cut()
        answering = asyncio.create_task(client.agent("desk").execute("Meanwhile", timeout=600))
        for _ in range(30):
            await asyncio.sleep(10)
            assert state(worker) == (True, False)
            assert says(worker, "'desk'", "does not answer")
        link.restore()
        assert (await answering).output == "Re: Meanwhile"
        await within(30, lambda: is_well(worker))


@in_virtual_time
async def test_broker_that_answers_but_takes_no_writes_is_named(link, connect, agent):
    async with connect() as client, Worker(link.client(), [agent()]) as worker:
        link.journal_error = MeshUnavailableError("There are not enough replicas.")
        answering = asyncio.create_task(answers(client))
        await asyncio.sleep(60)
        assert state(worker) == (True, False) and says(worker, "'desk'", "not enough replicas")
        link.journal_error = None
        assert await answering == RIGHT
        await within(30, lambda: is_well(worker))


@in_virtual_time
async def test_stuck_worker_is_not_live_and_leaves_its_partitions_until_it_recovers(
    link, connect, agent, triage, sink, file, published
):
    async with connect() as client, Worker(link.client(), [agent(), triage]) as stuck:
        async with Worker(connect(), [agent(), triage, sink]) as healthy:
            link.cut(is_stuck=True)
            assert state(stuck) == (False, False)
            tickets = file(*"abcd")
            assert await answers(client) == RIGHT
            await within(60, lambda: sorted(published) == tickets)
            await asyncio.sleep(120)
            assert says(stuck, "'desk'", "left its partitions") and not stuck.health().live
            assert is_well(healthy)
        link.restore()
        assert await answers(client) == RIGHT
        await within(30, lambda: is_well(stuck))


@in_virtual_time
async def test_worker_that_keeps_failing_by_itself_is_not_live_and_another_takes_over(
    link, connect, agent
):
    async with (
        connect() as client,
        Worker(link.client(), [agent()]) as broken,
        Worker(connect(), [agent()]),
    ):
        link.journal_error = RuntimeError("no file left to open; password=hunter2")
        answering = asyncio.create_task(answers(client))
        await within(30, lambda: not broken.health().live)
        assert says(broken, "'desk'", "RuntimeError", "no file left")
        assert not says(broken, "hunter2")
        assert await answering == RIGHT


@in_virtual_time
async def test_only_replica_keeps_trying_and_is_well_once_the_cause_has_gone(link, connect, agent):
    async with connect() as client, Worker(link.client(), [agent()]) as worker:
        link.journal_error = RuntimeError("no file left to open")
        answering = asyncio.create_task(answers(client))
        await within(30, lambda: not worker.health().live)
        await asyncio.sleep(10)
        assert not says(worker, "left its partitions")
        link.journal_error = None
        assert await answering == RIGHT
        await within(30, lambda: is_well(worker))


@in_virtual_time
async def test_users_topic_that_is_missing_needs_a_person_and_not_a_restart(
    broker, connect, triage, sink, file, published
):
    async with (
        Worker(connect(), [sink]),
        Worker(connect(), [triage]) as maker,
        Worker(connect(provisioning=False), [triage]) as worker,
    ):
        await maker.stop()
        broker.delete("tickets")
        await within(30, lambda: says(worker, "'triage'", "'tickets'"))
        await asyncio.sleep(120)
        assert state(worker) == (True, False)
        broker.create(TopicSpec("tickets", 2, 1, {}))
        tickets = file("a", "b")
        await within(30, lambda: is_well(worker) and sorted(published) == tickets)


@in_virtual_time
async def test_records_that_may_not_be_forwarded_wait_and_are_a_problem(
    link, triage, sink, file, published
):
    async with Worker(link.client(), [triage, sink]) as worker:
        link.forbidden.add("agent.triage.private.input")
        tickets = file("a", "b")
        await within(30, lambda: says(worker, "'triage'", "'tickets'", "may not write"))
        assert state(worker) == (True, False)
        link.forbidden.clear()
        await within(30, lambda: is_well(worker) and sorted(published) == tickets)


@in_virtual_time
async def test_heartbeats_that_are_refused_are_a_problem(link, agent):
    async with Worker(link.client(), [agent()]) as worker:
        link.forbidden.add("calf.agents")
        await within(60, lambda: says(worker, "cannot discover 'desk'"))
        assert state(worker) == (True, False)
        link.forbidden.clear()
        await within(30, lambda: is_well(worker))

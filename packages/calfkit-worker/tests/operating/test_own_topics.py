"""What happens to Calfkit's own topics under a live worker."""

import asyncio

import pytest

from calfkit import FaultTypes, Interactive, Worker
from calfkit_client.broker.transport import TopicSpec
from calfkit_core.exceptions import TopicConfigError
from calfkit_worker.store import backlog
from harness.control import fault_of, pending
from harness.virtual_time import in_virtual_time, within

DESK = ["agent.desk.private.input", "agent.desk.private.return", "calf.journal.desk"]
REFUND = ["tool.refund.input", "tool.refund.private.return", "calf.journal.tool.refund"]
SHARED = [
    *("calf.agents", "calf.capabilities", "calf.cancellations", "calf.approvals"),
    *("calf.deadletters", "tool.refund.output"),
]


@pytest.fixture
def nodes(agent, refund):
    return [agent(tools=[refund]), refund]


async def check_that_it_serves(connect, word, count=12):
    async with connect() as client:
        prompts = [f"{word} {n}" for n in range(count)]
        runs = [client.agent("desk").execute(prompt, timeout=120) for prompt in prompts]
        outputs = [result.output for result in await asyncio.gather(*runs)]
        assert outputs == [f"Re: {prompt}" for prompt in prompts]


def is_well(worker):
    return worker.health().ready and not worker.health().problems


@pytest.mark.parametrize("topic", [*SHARED, *DESK, *REFUND, "all"])
@in_virtual_time
async def test_worker_makes_a_deleted_topic_again_and_serves(
    broker, connect, nodes, hold, asked, topic
):
    hold.release()
    async with Worker(connect(), nodes) as worker:
        await check_that_it_serves(connect, "old")
        await asyncio.sleep(5)
        specs = [broker.specs[each] for each in (*SHARED, *DESK, *REFUND)]
        broker.wipe() if topic == "all" else broker.delete(topic)
        await within(30, lambda: all(spec in broker.specs.values() for spec in specs))
        await check_that_it_serves(connect, "new", 24)
        await within(30, lambda: is_well(worker))
        async with connect() as client:
            assert [*await client.mesh.get_agents(), *await client.mesh.get_tools()] == [
                "desk",
                "refund",
            ]
    assert len(asked) == 2 * (12 + 24)


@pytest.mark.parametrize("first_to_notice", ["the next look", "the next write"])
@pytest.mark.parametrize("is_remade", [False, True])
@in_virtual_time
async def test_run_whose_journal_is_deleted_ends_in_a_fault(
    broker, connect, nodes, hold, is_remade, first_to_notice
):
    async with connect() as client, Worker(connect(), nodes):
        handle = await client.agent("desk").start("Refund")
        await asyncio.sleep(6)
        (broker.remake if is_remade else broker.delete)("calf.journal.desk")
        if first_to_notice == "the next write":
            hold.release()
        report = await fault_of(handle)
    assert (report.error_type, report.origin_node_id) == (FaultTypes.DELIVERY_FAILED, "desk")
    assert "'calf.journal.desk' was deleted" in report.message


@in_virtual_time
async def test_run_that_has_failed_already_does_not_fail_again_with_its_journal(
    broker, connect, nodes, dead_letters
):
    async with Worker(connect(), nodes):
        async with connect() as client:
            await fault_of(await client.agent("desk").start("Fail"))
        await asyncio.sleep(5)
        broker.delete("calf.journal.desk")
        await asyncio.sleep(30)
    assert await dead_letters() == []


@pytest.mark.parametrize("topic", ["calf.cancellations", "calf.journal.desk"])
@in_virtual_time
async def test_topic_that_the_broker_made_again_by_itself_gets_its_settings_back(
    broker, connect, nodes, hold, topic
):
    hold.release()
    async with Worker(connect(), nodes):
        spec = broker.specs[topic]
        broker.delete(topic)
        broker.create(TopicSpec(topic, 1, 1, {"cleanup.policy": "delete"}))
        await within(30, lambda: broker.specs[topic] == spec)
        await check_that_it_serves(connect, "new")


@pytest.mark.parametrize("is_up", [True, False])
@pytest.mark.parametrize("topic", [*DESK, REFUND[0]])
@in_virtual_time
async def test_nodes_topics_all_grow_when_one_does(broker, connect, nodes, hold, topic, is_up):
    async with connect() as client:
        async with Worker(connect(), nodes):
            under_way = await client.agent("desk").start("Under way")
            await hold.reached()
            if is_up:
                broker.add_partitions(topic, 9)
            hold.release()
            await check_that_it_serves(connect, "up", 24)
            await asyncio.sleep(10)
        broker.add_partitions(topic, 9)
        async with Worker(connect(), nodes):
            await check_that_it_serves(connect, "again", 24)
        assert (await under_way.result()).output == "Re: Under way"
    family = DESK if topic in DESK else REFUND
    assert [broker.specs[each].partitions for each in family] == [9, 9, 9]


@in_virtual_time
async def test_worker_that_may_not_add_partitions_says_which_to_add(
    broker, link, connect, agent, monkeypatch
):
    async def refuse(topic):
        raise TopicConfigError("This user may not alter it.")

    monkeypatch.setattr(link, "amend", refuse)
    async with Worker(link.client(), [agent()]) as worker:
        broker.add_partitions(DESK[0], 9)
        serving = asyncio.create_task(check_that_it_serves(connect, "new", 24))
        await asyncio.sleep(60)
        health = worker.health()
        assert (health.live, health.ready) == (True, False)
        assert any("'desk'" in each and "Raise it to 9" in each for each in health.problems)
        for topic in DESK:
            broker.add_partitions(topic, 9)
        await serving
        await within(30, lambda: is_well(worker))


@in_virtual_time
async def test_cancel_outlives_its_table(broker, connect, nodes, hold):
    desk, refund = nodes
    async with connect() as client, Worker(connect(), [desk]):
        handle = await client.agent("desk").start("Refund")
        await asyncio.sleep(1)
        await handle.cancel()
        assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED
        broker.delete("calf.cancellations")
        await asyncio.sleep(10)
        async with Worker(connect(), [refund]):
            await asyncio.sleep(10)
    assert hold.entered == 0


@in_virtual_time
async def test_approval_outlives_its_table(broker, connect, agent, refund):
    desk = agent(tools=[refund], permission=Interactive())
    async with connect() as client, Worker(connect(), [desk, refund]):
        await client.agent("desk").start("Refund")
        [before] = await pending(client)
        broker.delete("calf.approvals")
        await asyncio.sleep(10)
        assert await client.approvals.list() == [before]


@in_virtual_time
async def test_a_lost_reply_is_asked_for_though_its_owner_stops_amid_its_replay(
    broker, connect, nodes, hold, monkeypatch
):
    desk, refund = nodes
    async with connect() as client, Worker(connect(), [refund]):
        async with Worker(connect(), [desk]):
            handle = await client.agent("desk").start("Pay")
            await hold.reached()
        hold.release()
        await asyncio.sleep(2)
        for partition in broker.partitions("agent.desk.private.return"):
            broker.expire(partition)
        with monkeypatch.context() as long_replay:
            long_replay.setattr(backlog, "_BEFORE_SERVING", 0)
            long_replay.setattr(backlog, "_PAUSE", 3)
            async with Worker(connect(), [desk]):
                await asyncio.sleep(1)
        async with Worker(connect(), [desk]):
            assert (await fault_of(handle)).error_type == FaultTypes.RUN_DUPLICATE

"""Topics that are deleted, made anew or emptied under a live client."""

import gc

import pytest

from calfkit import FaultTypes, Interactive, RunFailed, StatelessAgent, Worker, agent_tool, consumer
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from calfkit_client.client import connection_of
from harness import eventually
from harness.control import Hold, fault_of, next_of, output_of, pending, produce, records_in

INPUT = "agent.desk.private.input"
INBOXES = pytest.mark.parametrize("inbox", [None, "web"])


@pytest.fixture(autouse=True)
def look_often(monkeypatch):
    monkeypatch.setattr("calfkit_client.connection.RENEW_EVERY", 0.01)


def desk(script=lambda request: "Done.", **options):
    model = ScriptedModel(script)
    made = StatelessAgent("desk", model_client=model, **options)
    made.requests = model.requests
    return made


def broker_of(client):
    return connection_of(client).broker.broker


async def several_looks(client):
    leases = broker_of(client).logs["calf.inboxes", 0]
    enough = leases.end + 3
    await eventually(lambda: leases.end > enough)


def expire(broker, topic):
    for partition in broker.partitions(topic):
        broker.expire(partition)


def remake(broker, topic):
    broker.remake(topic)


def delete(broker, topic):
    broker.delete(topic)


@pytest.mark.parametrize("lose", [expire, remake, delete])
@pytest.mark.parametrize("way", ["start", "send"])
async def test_start_that_is_removed_before_anyone_serves_it_runs_once(lose, way):
    agent = desk()
    async with MemoryMesh() as client, client.events(terminal_only=True) as events:
        started = await getattr(client.agent("desk"), way)("Go")
        lose(broker_of(client), INPUT)
        async with Worker(client, [agent]):
            ending = await next_of(events)
            await client.agent("desk").execute("Again", timeout=30)
    assert (ending.correlation_id, ending.output) == (started.correlation_id, "Done.")
    assert len(agent.requests) == 2


async def test_start_that_is_removed_while_it_is_served_is_not_run_again():
    hold = Hold()
    agent = desk([hold.then("Done.")])
    async with MemoryMesh(agent) as client:
        handle = await client.agent("desk").start("Go")
        await hold.reached()
        expire(broker_of(client), INPUT)
        await eventually(lambda: records_in(client, INPUT))
        hold.release()
        assert await output_of(handle) == "Done."
    assert len(agent.requests) == 1


async def test_consumer_sees_a_start_once_though_it_is_sent_again():
    seen = []
    audit = consumer(subscribe_topics="orders", name="audit")(
        lambda ctx: seen.append(ctx.correlation_id)
    )
    async with MemoryMesh(audit) as client:
        await client.agent(topic="orders").send("Go", correlation_id="run")
        await eventually(lambda: seen)
        expire(broker_of(client), "orders")
        await eventually(lambda: records_in(client, "orders"))
        await produce(client, "orders", b'{"kind": "reply", "correlation_id": "last"}', b"run")
        await eventually(lambda: "last" in seen)
    assert seen == ["run", "last"]


async def test_start_that_only_waits_is_sent_once():
    async with MemoryMesh() as client:
        handle = await client.agent("desk").start("Go")
        await several_looks(client)
        assert len(await records_in(client, INPUT)) == 1
        async with Worker(client, [desk()]):
            assert await output_of(handle) == "Done."


@INBOXES
@pytest.mark.parametrize("lose", [remake, delete])
async def test_run_under_way_reports_to_an_inbox_that_was_deleted(inbox, lose):
    hold = Hold()
    agent = desk([hold.then("First."), "Second."])
    async with MemoryMesh(agent, inbox_topic=inbox) as client:
        handle = await client.agent("desk").start("Go")
        await hold.reached()
        lose(broker_of(client), client.inbox_topic)
        await eventually(lambda: client.inbox_topic in broker_of(client).specs)
        hold.release()
        assert await output_of(handle) == "First."
        assert await output_of(await client.agent("desk").start("Go")) == "Second."
        assert await output_of(await client.attach(handle.correlation_id)) == "First."


async def test_result_that_is_removed_unread_is_a_fault_and_no_second_run():
    hold = Hold()
    agent = desk([hold.then("Done.")])
    async with MemoryMesh(agent) as client:
        handle = await client.agent("desk").start("Go")
        await hold.reached()
        broker, inbox = broker_of(client), (client.inbox_topic, 0)
        log = broker.logs[inbox]

        def expire_the_reply():
            if log.records and b'"kind":"reply"' in log.records[-1].value:
                broker.expire(inbox)

        log.on_append.append(expire_the_reply)
        hold.release()
        report = await fault_of(handle)
    assert (report.error_type, len(agent.requests)) == (FaultTypes.DELIVERY_FAILED, 1)
    assert "retention" in report.message


async def test_run_on_a_broker_that_comes_back_empty_is_a_fault_and_the_client_goes_on():
    async with MemoryMesh() as client:
        handle = await client.agent("desk").start("Go")
        await client.cancel("other")
        broker_of(client).wipe()
        assert (await fault_of(handle)).error_type == FaultTypes.DELIVERY_FAILED
        await client.cancel("cancelled")
        async with Worker(client, [desk()]):
            assert await output_of(await client.agent("desk").start("Go")) == "Done."
            late = await client.agent("desk").start("Go", correlation_id="cancelled")
            assert (await fault_of(late)).error_type == FaultTypes.RUN_CANCELLED


async def test_sent_run_that_a_worker_may_have_forgotten_fails_in_the_event_stream(caplog):
    async with MemoryMesh() as client, client.events() as events:
        sent = await client.agent("desk").send("Go")
        broker = broker_of(client)
        broker.now = lambda now=broker.now: now() + 7 * 24 * 3600
        await several_looks(client)
        expire(broker, INPUT)
        ending = await next_of(events)
    assert isinstance(ending, RunFailed)
    assert ending.report.error_type == FaultTypes.DELIVERY_FAILED
    assert ending.correlation_id == sent.correlation_id
    assert sent.correlation_id in caplog.text


async def test_inbox_that_is_given_partitions_is_read_whole():
    async with MemoryMesh(desk(), inbox_topic="web") as client:
        for number in range(8):
            await client.agent("desk").execute("Go", correlation_id=f"before-{number}")
        broker_of(client).add_partitions("web", 7)
        for number in range(8):
            assert await output_of(await client.agent("desk").start("Go")) == "Done."
            assert await output_of(await client.attach(f"before-{number}")) == "Done."


async def test_tables_forget_the_rows_of_a_topic_that_was_made_anew():
    @agent_tool
    def refund() -> str:
        return "Paid."

    agent = desk(lambda request: tool_call("refund"), tools=[refund], permission=Interactive())
    async with MemoryMesh() as client:
        async with Worker(client, [agent, refund]):
            await client.agent("desk").send("Go")
            await pending(client)
        for topic in "calf.approvals", "calf.agents":
            broker_of(client).remake(topic)
        assert await client.approvals.list() == []
        async with Worker(client, [agent, refund]):
            await pending(client)
            assert list(await client.mesh.get_agents()) == ["desk"]


async def test_sent_runs_are_forgotten_once_a_worker_has_read_them():
    async with MemoryMesh(desk()) as client:
        for _ in range(5):
            await client.agent("desk").send("Go")
        await eventually(lambda: gc.collect() >= 0 and not connection_of(client).inbox._feeds)

"""No failure is left for nobody to find."""

import asyncio
from functools import partial
from itertools import pairwise

import pytest

from calfkit import (
    FaultTypes,
    Handoff,
    LifecycleConfigError,
    Messaging,
    StatelessAgent,
    Worker,
    agent_tool,
    consumer,
)
from calfkit.testing import ScriptedModel
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters, replay
from harness.control import consult, hand_off, records_in
from harness.virtual_time import in_virtual_time, within


@pytest.fixture
def chain(agent, triage):
    """`triage`, and agents that each take up the last one's output."""

    def chain(length, end):
        topics = ["answers", *(f"link{n}" for n in range(1, length - 1)), end]
        pairs = pairwise(topics)
        return [triage] + [
            agent(f"after_{source}", subscribe_topics=source, publish_topic=target)
            for source, target in pairs
        ]

    return chain


@pytest.mark.parametrize("length", [2, 3])
@in_virtual_time
async def test_first_agents_fault_comes_out_at_the_end_of_the_chain(
    connect, chain, file, asked, dead_letters, length
):
    faults = []

    @consumer(subscribe_topics="end")
    async def last(ctx):
        faults.append(ctx.fault)

    async with Worker(connect(), [*chain(length, "end"), last]):
        file("Fail")
        await asyncio.sleep(30)
    [fault] = faults
    assert (fault.origin_node_id, fault.exception.type) == ("triage", "KeyError")
    assert (asked, await dead_letters()) == (["Fail"], [])


@pytest.mark.parametrize("end", [None, "tickets"], ids=["dead end", "ring"])
@in_virtual_time
async def test_fault_of_a_chain_with_no_outlet_is_a_dead_letter(
    connect, agent, dead_letters, asked, end
):
    first = agent("first", subscribe_topics="tickets", publish_topic="between")
    second = agent("second", subscribe_topics="between", publish_topic=end)
    async with connect() as client, Worker(connect(), [first, second]):
        await client.agent("first").send("Fail")
        await asyncio.sleep(30)
    [letter] = await dead_letters()
    assert (letter.cause.report.origin_node_id, asked) == ("first", ["Fail"])


@pytest.mark.parametrize(("verb", "namespace"), [("send", ""), ("start", "staging")])
@in_virtual_time
async def test_fault_after_the_sender_has_closed_is_a_dead_letter(
    connect, agent, caplog, verb, namespace
):
    connect = partial(connect, namespace=namespace)
    async with Worker(connect(), [agent()]):
        pass
    async with connect() as client:
        for prompt in ("Fail", "Succeed"):
            await getattr(client.agent("desk"), verb)(prompt, correlation_id=f"run-{prompt}")
    async with connect() as client, Worker(client, [agent()]):
        await asyncio.sleep(30)
        [letter] = await read_dead_letters(connection_of(client).transport)
    assert (letter.record.key, letter.cause.report.exception.type) == (b"run-Fail", "KeyError")
    assert "run-Fail" in caplog.text


@in_virtual_time
async def test_call_to_a_tool_that_nobody_serves_is_named_and_goes_on_waiting(
    connect, agent, refund, hold, caplog
):
    hold.release()
    async with connect() as client, Worker(connect(), [agent(tools=[refund])]) as worker:
        handle = await client.agent("desk").start("Refund")
        await within(30, lambda: "'refund', which no worker serves" in caplog.text)
        await asyncio.sleep(120)
        [problem] = worker.health().problems
        assert "'desk'" in problem and "'refund'" in problem and worker.health().ready
        assert len(caplog.records) == 1
        async with Worker(connect(), [refund]):
            assert (await handle.result()).output == "Re: Refund"
        await within(30, lambda: not worker.health().problems)


@pytest.mark.parametrize(("peers", "turn"), [(Messaging, consult), (Handoff, hand_off)])
@in_virtual_time
async def test_call_to_a_peer_that_has_just_left_is_named(
    connect, agent, hold, caplog, peers, turn
):
    model = ScriptedModel([hold.then(turn("expert")), "Done."])
    desk = StatelessAgent("desk", model_client=model, peers=[peers("expert")])
    async with connect() as client, Worker(connect(), [desk]):
        async with Worker(connect(), [agent("expert")]):
            await client.agent("desk").start("Ask")
            await hold.reached()
        hold.release()
        await within(30, lambda: "agent 'expert', which no worker serves" in caplog.text)


@in_virtual_time
async def test_replayed_record_still_has_its_headers(
    connect, link, agent, file, asked, dead_letters
):
    async def prompt_from(record):
        return record.headers["customer"].decode()

    async with Worker(connect(), [agent(subscribe_topics="tickets")]):
        file("Hi", headers=[("customer", b"ada")])
        [letter] = await within(30, dead_letters)
    async with Worker(connect(), [agent(subscribe_topics="tickets", prompt_from=prompt_from)]):
        await replay(link, letter)
        await within(30, lambda: asked == ["ada"])


@pytest.mark.parametrize("kind", ["agent", "tool"])
@in_virtual_time
async def test_worker_of_another_group_is_refused_before_it_takes_a_partition(
    broker, connect, agent, refund, kind
):
    node = agent() if kind == "agent" else refund
    async with Worker(connect(), [node], name="production") as production:
        await asyncio.sleep(5)
        journals = {p: log.end for p, log in broker.logs.items() if "journal" in p.topic}
        with pytest.raises(LifecycleConfigError, match=r"'production'.*'staging'.*namespace="):
            await Worker(connect(), [node], group_id="staging").start()
        assert journals == {p: broker.logs[p].end for p in journals}
        assert production.health().ready
    async with Worker(connect(), [node], group_id="staging") as renamed:
        assert renamed.health().ready


@in_virtual_time
async def test_one_of_two_groups_that_start_at_once_is_refused(connect, agent):
    workers = [Worker(connect(), [agent()], group_id=group) for group in ("one", "other")]
    started = await asyncio.gather(*(each.start() for each in workers), return_exceptions=True)
    assert sorted(type(each).__name__ for each in started) == ["LifecycleConfigError", "NoneType"]
    async with connect() as client:
        assert (await client.agent("desk").execute("Hi")).output == "Re: Hi"
    await asyncio.gather(*(each.stop() for each in workers))


@in_virtual_time
async def test_tool_may_have_an_agents_name_and_another_group(connect, agent, refund):
    async with Worker(connect(), [refund]), Worker(connect(), [agent("refund")]) as worker:
        assert worker.health().ready


@in_virtual_time
async def test_copy_is_written_when_the_broker_is_back(
    link, connect, agent, sink, published, monkeypatch
):
    send = link.send

    async def lose_the_broker(topic, *args, **options):
        if topic == "answers":
            monkeypatch.undo()
            link.cut()
            asyncio.get_running_loop().call_later(6, link.restore)
        return await send(topic, *args, **options)

    monkeypatch.setattr(link, "send", lose_the_broker)
    async with (
        connect() as client,
        Worker(link.client(), [agent(publish_topic="answers")]),
        Worker(connect(), [sink]),
    ):
        await client.agent("desk").execute("Hi")
        await within(30, lambda: published == ["Re: Hi"])


@in_virtual_time
async def test_copy_that_a_stopped_worker_could_not_write_is_written_by_the_next(
    link, connect, agent, sink, published, asked, monkeypatch
):
    send = link.send

    async def hang_on_the_copy(topic, *args, **options):
        return await (
            asyncio.Event().wait() if topic == "answers" else send(topic, *args, **options)
        )

    monkeypatch.setattr(link, "send", hang_on_the_copy)
    desk = agent(publish_topic="answers")
    async with connect() as client, Worker(connect(), [sink]):
        async with Worker(link.client(), [desk]):
            await client.agent("desk").execute("Hi")
        async with Worker(connect(), [desk]):
            await within(30, lambda: published == ["Re: Hi"])
    assert asked == ["Hi"]


@in_virtual_time
async def test_copy_that_is_refused_is_a_dead_letter_and_the_caller_is_answered(
    link, connect, agent, dead_letters
):
    link.forbidden.add("answers")
    async with connect() as client, Worker(link.client(), [agent(publish_topic="answers")]):
        assert (await client.agent("desk").execute("Hi")).output == "Re: Hi"
        [letter] = await within(30, dead_letters)
    assert letter.cause.report.error_type == FaultTypes.DELIVERY_FAILED
    assert "'answers'" in letter.cause.report.message and b"Re: Hi" in letter.record.value


@in_virtual_time
async def test_tools_copy_holds_no_deps(connect, agent):
    @agent_tool
    async def whoami(ctx) -> int:
        return len(ctx.deps["token"])

    async with connect() as client, Worker(connect(), [agent(tools=[whoami]), whoami]):
        await client.agent("desk").execute("Hi", deps={"token": "s3cret"})
        [copy] = await records_in(client, "tool.whoami.output")
    assert b"s3cret" not in copy.value

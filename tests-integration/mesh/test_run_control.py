"""Approvals, cancels, deadlines, reattaching, streaming and triggers, on real brokers."""

import asyncio
from contextlib import suppress

import pytest

from calfkit import (
    Allow,
    Client,
    Deny,
    FaultTypes,
    Interactive,
    Messaging,
    Pricing,
    ProvisioningConfig,
    StatelessAgent,
    Worker,
    agent_tool,
)
from calfkit.events import TextChunk, TurnEnd, Usage
from calfkit.exceptions import ApprovalNotPendingError
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters
from calfkit_core.formats import wire
from harness import eventually, unique
from harness.control import (
    Hold,
    all_of,
    consult,
    fault_of,
    next_of,
    outcomes_of,
    output_of,
    pending,
    produce,
    progress_of,
    records_in,
    results_in,
    table_keys,
)
from harness.provider import APIS, HANG, Gate, Provider, Reply, by_turn, call

WORKER = """
    import asyncio, sys
    from calfkit import Client, Interactive, OpenAIModelClient, StatelessAgent, Worker, agent_tool

    address, name, hosted = sys.argv[1:]

    @agent_tool(name=f"pay_{name}")
    def pay(amount: int) -> str:
        print("paying", amount)
        return f"paid {amount}"

    model = OpenAIModelClient("gpt-4.1")
    desk = StatelessAgent(name, model_client=model, tools=[pay], permission=Interactive())
    nodes = {"agent": [desk], "tool": [pay], "both": [desk, pay]}[hosted]
    worker = Worker(Client.connect(address), nodes, 4)
    worker.after_startup(lambda ctx: print("ready"))
    asyncio.run(worker.run())
"""

DECIDER = """
    import asyncio, sys
    from calfkit import Allow, Client, Deny

    async def main(address, run):
        async with Client.connect(address) as client:
            for approval in await client.approvals.list():
                if approval.correlation_id == run:
                    small = approval.request.detail["args"]["amount"] < 100
                    await client.approvals.resolve(approval.id, Allow() if small else Deny("No."))

    asyncio.run(main(*sys.argv[1:]))
"""

FOLLOWER = """
    import asyncio, sys
    from calfkit import Client

    async def main(address, inbox, run):
        async with Client.connect(address, inbox_topic=inbox) as client:
            handle = await client.attach(run)
            async for event in handle.stream():
                print(event.kind)
            print((await handle.result()).output)

    asyncio.run(main(*sys.argv[1:]))
"""

pytestmark = pytest.mark.slow_on_tansu


@pytest.fixture
def inbox():
    return unique("inbox")


@pytest.fixture
def connect(broker, inbox):
    provisioning = ProvisioningConfig(enabled=True)
    return lambda: Client.connect(broker.address, inbox_topic=inbox, provisioning=provisioning)


@pytest.fixture
async def client(connect):
    async with connect() as client:
        yield client


@pytest.fixture
async def serve(client):
    """Starts a worker in this process for each list of nodes, all at once."""
    workers = []

    async def serve(*groups):
        started = [Worker(client, nodes, 8) for nodes in groups]
        workers.extend(started)
        await asyncio.gather(*(worker.start() for worker in started))
        return started

    yield serve
    await asyncio.gather(*(worker.stop() for worker in workers))


def scripted(script, **options):
    return StatelessAgent(unique("desk"), model_client=ScriptedModel(script), **options)


async def no_new_rows(client, earlier):
    """Decisions aside, which stay for longer than a test should wait."""

    async def cleared():
        return all("/" in key for key in await table_keys(client) - earlier)

    await eventually(cleared)


async def test_runs_end_rightly_after_every_worker_is_killed(broker, client, processes):
    """One run waits for two approvals, and another is halfway through a streamed turn."""
    name, earlier_rows = unique("desk"), await table_keys(client)
    refunds = by_turn([[call(f"pay_{name}", amount=n) for n in (5, 500)], "One is paid."])
    greetings = [Reply(["Hello ", "lost"], pause=HANG.gate), Reply(["Hel", "lo again."])]

    with Provider(lambda r: greetings.pop(0) if r.prompt == "Hi" else refunds(r)) as provider:

        def start(hosted):
            return processes.start(WORKER, broker.address, name, hosted, env=provider.env)

        first = await asyncio.gather(start("agent"), start("tool"))
        refunding = await client.agent(name).start("Refund both.")
        greeting = await client.agent(name).start("Hi", progress=True)
        run = refunding.correlation_id
        await pending(client, 2, run=run)
        text = greeting.text()
        assert await next_of(text) == "Hello "
        for worker in first:
            worker.kill()

        decider = await processes.start(DECIDER, broker.address, run, ready=None)
        assert await decider.wait() == 0
        await pending(client, 0, run=run)
        second = await start("both")

        result = await refunding.result(timeout=60)
        assert await all_of(text) == ["again."]

    assert (result.output, result.usage) == (
        "One is paid.",
        Usage(20, 10, 30, pytest.approx(0.00012)),
    )
    asked = [request.results for request in provider.requests if request.prompt != "Hi"]
    assert [len(results) for results in asked] == [0, 2]
    assert asked[1][0] == "paid 5"
    assert "No." in asked[1][1]
    assert sorted(await outcomes_of(refunding)) == ["denied", "success"]
    printed = "".join(worker.output for worker in [*first, second]).splitlines()
    assert [line for line in printed if line.startswith("paying")] == ["paying 5"]
    ends = await progress_of(greeting, TurnEnd)
    assert [end.event.stop_reason for end in ends] == ["discarded", "end_turn"]
    await no_new_rows(client, earlier_rows)


async def test_racing_decisions_have_one_winner_and_finished_runs_leave_no_rows(
    client, connect, serve
):
    paid, earlier_rows = [], await table_keys(client)
    pay = agent_tool(lambda run: paid.append(run) or "paid", name=unique("pay"))

    def script(request):
        return (
            "Over." if results_in(request) else tool_call(pay.name, run=request.messages[0].content)
        )

    desk = scripted(script, tools=[pay], permission=Interactive())
    hasty = scripted(script, tools=[pay], permission=Interactive(timeout=0.1))
    await serve([desk, hasty, pay])

    async def decide(decider, approval, decision):
        with suppress(ApprovalNotPendingError):
            await decider.approvals.resolve(approval.id, decision)
            return decision

    async def race(run, one, other):
        handle = await client.agent(desk.name).start(run)
        [approval] = await pending(client, run=handle.correlation_id)
        tries = await asyncio.gather(
            decide(one, approval, Allow()), decide(other, approval, Deny())
        )
        [winner] = filter(None, tries)
        await output_of(handle)
        assert paid.count(run) == (winner == Allow())
        await client.cancel(handle.correlation_id)

    async def cancelled():
        handle = await client.agent(desk.name).start("cancelled")
        await pending(client, run=handle.correlation_id)
        await handle.cancel()
        assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED

    async def unanswered():
        assert await outcomes_of(await client.agent(hasty.name).start("late")) == ["denied"]

    async with connect() as a, connect() as b:
        races = [race(f"run {n}", *((a, b) if n % 2 else (b, a))) for n in range(8)]
        await asyncio.gather(*races, cancelled(), unanswered())
    await no_new_rows(client, earlier_rows)


async def test_cancel_and_deadlines_reach_other_workers_and_those_that_are_down(
    client, connect, serve
):
    hold, started, earlier_rows = Hold(), [], await table_keys(client)

    async def work() -> str:
        return await hold("done")

    slow = agent_tool(work, name=unique("slow"))
    absent = agent_tool(lambda why: started.append(why) or "done", name=unique("absent"))

    def peer_script(request):
        why = request.messages[0].content
        stuck = [tool_call(slow.name), tool_call(slow.name)] if "cancel" in why else []
        return "Over." if results_in(request) else [*stuck, tool_call(absent.name, why=why)]

    peer = scripted(peer_script, tools=[slow, absent])
    front = scripted(lambda _: consult(peer.name, "cancel"), peers=[Messaging(peer.name)])
    await serve([front], [peer], [slow])

    cancelled = await client.agent(front.name).start("Go")
    expired = await client.agent(peer.name).start("expire", deadline=2)
    await hold.reached()
    async with connect() as operator:
        await operator.cancel(cancelled.correlation_id)
    assert (await fault_of(cancelled)).error_type == FaultTypes.RUN_CANCELLED
    assert (await fault_of(expired)).error_type == FaultTypes.DEADLINE_EXCEEDED

    await serve([absent])
    await no_new_rows(client, earlier_rows)
    assert await output_of(await client.agent(peer.name).start("wanted")) == "Over."
    assert (started, hold.entered, hold.cancelled) == (["wanted"], 1, 1)


async def test_other_processes_attach_before_and_after_the_end_and_a_retry_joins(
    broker, inbox, connect, client, serve, processes
):
    hold = Hold()

    async def work() -> str:
        return await hold("done")

    slow = agent_tool(work, name=unique("slow"))
    desk = scripted([tool_call(slow.name), "All done."], tools=[slow])
    await serve([desk, slow])
    async with connect() as gone:
        run = (await gone.agent(desk.name).send("Go")).correlation_id
    await hold.reached()

    before = await processes.start(FOLLOWER, broker.address, inbox, run, ready="tool_call")
    retry = await client.agent(desk.name).start("Go", correlation_id=run)
    hold.release()
    assert await before.wait() == 0
    after = await processes.start(FOLLOWER, broker.address, inbox, run, ready=None)
    assert await after.wait() == 0

    kinds = ["tool_call", "tool_result", "run_completed"]
    assert before.output.splitlines() == after.output.splitlines() == [*kinds, "All done."]
    assert [event.kind for event in await all_of(retry.stream())] == kinds
    assert hold.entered == 1


async def test_text_streams_from_each_sdk_before_its_turn_ends(client, serve):
    words = [f"word{n} " for n in range(300)]
    with Provider() as provider:
        pricing = Pricing(1000, 2000)
        desks = [
            StatelessAgent(unique(api), model_client=provider.client(api), pricing=pricing)
            for api in APIS
        ]
        await serve(desks)
        for desk in desks:
            pause = Gate()
            provider.script = [Reply(words, pause=pause)]
            handle = await client.agent(desk.name).start("Go", progress=True)
            text = handle.text()
            assert await next_of(text) == words[0]
            pause.open()
            assert "".join(await all_of(text)) == "".join(words[1:])
            chunks = [progress.event.text for progress in await progress_of(handle, TextChunk)]
            assert "".join(chunks) == "".join(words)
            [end] = await progress_of(handle, TurnEnd)
            assert end.event.usage == (await handle.result()).usage == Usage(10, 5, 15, 0.02)


async def test_records_start_runs_once_each_from_the_first_start_on(broker, client, serve):
    tickets, answers = unique("tickets"), unique("answers")
    desk = scripted(
        lambda request: f"Re: {request.messages[0].content}",
        subscribe_topics=tickets,
        publish_topic=answers,
        prompt_from=lambda record: record.json()["body"],
    )

    async def file(*bodies):
        values = [b'{"body": "%s"}' % body.encode() for body in bodies]
        await asyncio.gather(*(produce(client, tickets, value, value) for value in values))

    async def published(count):
        async def enough():
            records = await records_in(client, answers)
            return len(records) >= count and records

        return sorted(wire.decode(r.value).parts[0].text for r in await eventually(enough))

    async def dead_letters():
        letters = await read_dead_letters(connection_of(client).transport)
        return [letter.record.value for letter in letters if letter.cause.node == desk.name]

    await connection_of(client).transport.start()
    await connection_of(client).topics.expect([tickets])
    await file(*(f"old {n}" for n in range(20)))
    [worker] = await serve([desk])
    await produce(client, tickets, b"<ticket/>", b"xml")
    await file("new")
    assert await published(1) == ["Re: new"]
    assert await eventually(dead_letters) == [b"<ticket/>"]
    await worker.stop()

    # What a forwarder that died before its commit would write again.
    inlet = f"agent.{desk.name}.private.input"
    [copy] = [record for record in await records_in(client, inlet) if b"new" in record.value]
    await produce(client, inlet, copy.value, copy.key, list(copy.headers))
    waiting = [f"while down {n}" for n in range(300)]
    await file(*waiting)
    await serve([desk])
    assert await published(301) == sorted(f"Re: {body}" for body in ["new", *waiting])

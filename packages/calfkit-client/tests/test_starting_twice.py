"""A correlation id that is used again, and a dead letter that is replayed."""

import asyncio
import gc

import pytest
from pydantic_ai.messages import ModelRequest, UserPromptPart

from calfkit import (
    ClientTimeoutError,
    FaultTypes,
    Handoff,
    Messaging,
    RunFailed,
    StatelessAgent,
    ToolContext,
    Worker,
    agent_tool,
    consumer,
)
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters, replay
from calfkit_worker.testing.transport import MemoryTransport
from harness import eventually
from harness.control import (
    Hold,
    consult,
    fault_of,
    hand_off,
    neighbour,
    next_of,
    output_of,
    produce,
    records_in,
)
from harness.virtual_time import Link


def agent(script, name="desk", **options):
    model = ScriptedModel(script)
    made = StatelessAgent(name, model_client=model, **options)
    made.requests = model.requests
    return made


def broker_of(client):
    return connection_of(client).broker.broker


def first_start():
    return {
        "prompt": "Refund 5.",
        "correlation_id": "order-7",
        "message_history": [
            ModelRequest(parts=[UserPromptPart("Hello.")]),
            {"role": "assistant", "content": "How can I help?"},
        ],
        "deps": {"customer": "ada", "admin": False},
    }


@pytest.mark.parametrize("has_ended", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        {"prompt": "Refund 500."},
        {"message_history": first_start()["message_history"][:1]},
        {"deps": {"customer": "bob", "admin": False}},
        {"deps": {"customer": "ada", "admin": 0}},
        {"temp_instructions": "Be brief."},
        {"author": "bob"},
    ],
    ids=lambda change: next(iter(change)),
)
async def test_used_id_with_another_request_is_refused(change, has_ended):
    hold = Hold()

    @agent_tool
    async def slow() -> str:
        return await hold("done")

    desk = agent([tool_call("slow"), "Paid 5."], tools=[slow])
    async with MemoryMesh(desk, slow) as client:
        first = await client.agent("desk").start(**first_start())
        await hold.reached()
        if has_ended:
            hold.release()
            await output_of(first)
        report = await fault_of(await client.agent("desk").start(**first_start() | change))
        hold.release()
        assert await output_of(first) == "Paid 5."
        assert await output_of(await client.attach("order-7")) == "Paid 5."
    assert report.error_type == FaultTypes.RUN_DUPLICATE
    assert "another prompt" in report.message
    assert len(desk.requests) == 2


async def test_same_request_built_anew_joins_whatever_its_limits():
    async with MemoryMesh() as client:
        for change in {}, {"deps": {"admin": False, "customer": "ada"}, "deadline": 600}:
            async with Worker(client, [agent([f"Paid with {change}."])]):
                handle = await client.agent("desk").start(**first_start() | change)
                assert await output_of(handle) == "Paid with {}."


async def test_deps_of_the_factory_count_as_the_runs_own():
    users = iter(["ada", "bob"])
    async with MemoryMesh(agent(["Ada's."]), deps_factory=lambda: {"user": next(users)}) as client:
        await client.agent("desk").execute("My balance?", correlation_id="1")
        handle = await client.agent("desk").start("My balance?", correlation_id="1")
        assert (await fault_of(handle)).error_type == FaultTypes.RUN_DUPLICATE


async def test_refusal_of_a_sent_run_is_an_event_and_a_warning(caplog):
    async with MemoryMesh(agent(["Paid 5."])) as client:
        await client.agent("desk").execute(**first_start())
        async with client.events() as events:
            await client.agent("desk").send(**first_start())
            await client.agent("desk").send(**first_start() | {"prompt": "Refund 500."})
            ending = await next_of(events)
    assert isinstance(ending, RunFailed) and "another prompt" in ending.report.message
    assert caplog.text.count("'order-7' has failed") == 1


def line_of_handoffs(script):
    """`front` hands off to `middle`, and that to `desk`."""
    pairs = ("front", "middle"), ("middle", "desk")
    return [*(agent([hand_off(b)], a, peers=[Handoff(b)]) for a, b in pairs), agent(script)]


def empty(client, topic):
    for partition in broker_of(client).partitions(topic):
        broker_of(client).expire(partition)


@pytest.mark.parametrize("inbox", ["web", "other"])
@pytest.mark.parametrize("name", ["desk", "middle", "front"])
async def test_retry_ends_when_the_first_result_has_left_the_inbox(inbox, name):
    nodes = line_of_handoffs(["Done."])
    async with MemoryMesh(*nodes, inbox_topic="web") as first:
        await first.agent(name).execute("Go", correlation_id="run")
        empty(first, "web")
        async with neighbour(first, inbox_topic=inbox) as client:
            retry = await client.agent(name).start("Go", correlation_id="run")
            assert (await fault_of(retry)).error_type == FaultTypes.RUN_DUPLICATE
    assert len(nodes[-1].requests) == 1


async def test_retry_waits_for_a_run_that_goes_on_after_its_handoffs():
    hold = Hold()

    @agent_tool
    async def slow() -> str:
        return await hold("done")

    *others, desk = line_of_handoffs([tool_call("slow"), "Done."])
    desk.add_tools(slow)
    async with MemoryMesh(*others, desk, slow, inbox_topic="web") as client:
        await client.agent("front").send("Go", correlation_id="run")
        await hold.reached()
        empty(client, "web")
        retry = await client.agent("front").start("Go", correlation_id="run")

        async def is_asked():
            return len(await records_in(client, "agent.desk.private.input")) == 2

        await eventually(is_asked)
        hold.release()
        assert await output_of(retry) == "Done."
    assert len(desk.requests) == 2


@pytest.fixture
def readers(monkeypatch):
    """Every reader that has been opened."""
    opened, make = [], MemoryTransport.reader
    monkeypatch.setattr(
        MemoryTransport, "reader", lambda *a, **k: opened.append(make(*a, **k)) or opened[-1]
    )
    return opened


async def test_retries_that_time_out_and_are_dropped_leave_nothing(monkeypatch, readers):
    monkeypatch.setattr("calfkit_client.connection.RENEW_EVERY", 0.01)
    hold = Hold()

    @agent_tool
    async def slow() -> str:
        return await hold("done")

    async def retry_and_give_up():
        handle = await client.agent("desk").start("Go", correlation_id="run")
        await next_of(handle.stream())
        with pytest.raises(ClientTimeoutError):
            await handle.result(timeout=0.001)

    def reading_the_first_inbox():
        gc.collect()
        return len(broker_of(first).logs[first.inbox_topic, 0].on_append)

    desk = agent([tool_call("slow"), "Done."], tools=[slow])
    async with MemoryMesh(desk, slow) as first, neighbour(first) as client:
        handle = await first.agent("desk").start("Go", correlation_id="run")
        await retry_and_give_up()
        before = len(asyncio.all_tasks()), len(readers)
        await asyncio.gather(*(retry_and_give_up() for _ in range(40)))
        await eventually(lambda: reading_the_first_inbox() == 1)
        await eventually(lambda: len(asyncio.all_tasks()) <= before[0])
        assert len(readers) == before[1]
        hold.release()
        assert await output_of(handle) == "Done."


async def test_attaching_opens_no_reader_for_each_run(readers):
    async with MemoryMesh(agent(lambda request: request.messages[0].content)) as client:
        runs = [f"run-{number}" for number in range(30)]
        for run in runs:
            await client.agent("desk").execute(run, correlation_id=run)
        before = len(readers)
        for _ in range(2):
            handles = await asyncio.gather(*map(client.attach, runs))
            assert [await output_of(handle) for handle in handles] == runs
        assert len(readers) == before + 1


async def replay_last(client, count=1):
    transport = connection_of(client).transport

    async def letters():
        found = await read_dead_letters(transport)
        return len(found) >= count and found

    await replay(transport, (await eventually(letters))[-1])


async def test_replayed_dead_letter_keeps_its_idempotency_key():
    keys = []

    @consumer(subscribe_topics="refunds")
    def pay(ctx):
        keys.append(ctx.idempotency_key)
        raise ConnectionError("It was paid, but the answer was lost.")

    async with MemoryMesh(agent(["Refund 5."], publish_topic="refunds"), pay) as client:
        await client.agent("desk").execute("Go")
        for count in 1, 2:
            await replay_last(client, count)
        await eventually(lambda: len(keys) == 3)
    assert len(set(keys)) == 1


@pytest.mark.parametrize("way", ["itself", "consult", "handoff"])
async def test_each_replay_of_a_run_makes_its_calls_with_the_same_idempotency_keys(way):
    keys, prompts = [], iter([{}, {"text": "Refund."}, {"text": "Refund."}])

    @agent_tool
    def refund(ctx: ToolContext, euros: int) -> str:
        keys.append((euros, ctx.idempotency_key))
        return "Paid."

    def pay(request):
        turns = {0: [tool_call("refund", euros=n) for n in (1, 2)], 2: tool_call("refund", euros=3)}
        return turns.get(sum(each.content == "Paid." for each in request.messages), "Done.")

    def pass_on(request):
        if request.messages[-1].role == "tool":
            return "Done."
        return consult("clerk") if way == "consult" else hand_off("clerk")

    trigger = {"subscribe_topics": "orders", "prompt_from": lambda record: next(prompts)["text"]}
    if way == "itself":
        nodes = [agent(pay, tools=[refund], **trigger)]
    else:
        peers = [Messaging("clerk") if way == "consult" else Handoff("clerk")]
        nodes = [agent(pass_on, peers=peers, **trigger), agent(pay, "clerk", tools=[refund])]

    async with MemoryMesh(*nodes, refund) as client:
        await produce(client, "orders", b"{}")
        for _ in range(2):
            await replay_last(client)
        await eventually(lambda: len(keys) == 6)
    assert len(set(keys)) == len({key for _, key in keys}) == 3


@pytest.mark.parametrize("has_ended", [True, False])
async def test_retry_joins_its_first_start_after_the_agent_has_gained_partitions(has_ended):
    hold, runs = Hold(), [f"order-{n}" for n in range(12)]
    desk = agent(lambda request: hold("Paid."))
    async with MemoryMesh(desk) as client:
        first = [await client.agent("desk").start("Pay.", correlation_id=run) for run in runs]
        await hold.reached(12)
        if has_ended:
            hold.release()
            await asyncio.gather(*map(output_of, first))
        for topic in [topic for topic in broker_of(client).specs if "desk" in topic]:
            broker_of(client).add_partitions(topic, 9)
        async with neighbour(client) as other:
            again = [await other.agent("desk").start("Pay.", correlation_id=run) for run in runs]
            hold.release()
            assert [await output_of(handle) for handle in again] == ["Paid."] * 12
    assert len(desk.requests) == 12


async def test_start_with_no_chosen_id_needs_no_table():
    async with MemoryMesh(agent(["Paid."])) as client:
        await client.agent("desk").execute("Pay.")
        assert "calf.conversations" not in broker_of(client).specs


async def test_caller_that_may_not_record_the_count_is_warned_once_and_served(caplog):
    async with MemoryMesh(agent(["Paid.", "Paid."])) as client:
        link = Link(broker_of(client))
        link.forbidden.add("calf.conversations")
        async with link.client() as caller:
            for run in "a", "b", "a":
                assert (await caller.agent("desk").execute("Pay.", correlation_id=run)).output
    assert caplog.text.count("Read and Write 'calf.conversations'") == 1

import asyncio
from collections import defaultdict
from unittest.mock import patch

import pytest

from calfkit import (
    Agent,
    Allow,
    Budget,
    FaultTypes,
    Handoff,
    Interactive,
    Messaging,
    NodeFaultError,
    Retry,
    RunNotResumableError,
    Worker,
    agent_tool,
)
from calfkit.models import Call, ReturnCall, State
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from calfkit_client.runs.catalog import failed_run
from calfkit_core.formats import wire
from calfkit_core.limits import FAILED_FRAME_MEMORY
from calfkit_worker.services.outbox import Outbox
from harness import eventually
from harness.authoring import node, topic_of
from harness.control import (
    Hold,
    consult,
    fault_of,
    hand_off,
    output_of,
    pending,
    produce,
    records_in,
)


class Shop:
    """Tools that note their keys, and raise while they are in `broken`."""

    def __init__(self):
        self.keys, self.broken, self.turns = defaultdict(list), set(), []

    def tool(self, name, hold=None, **options):
        @agent_tool(name=name, **options)
        async def work(ctx) -> str:
            self.keys[name].append(ctx.idempotency_key)
            if name in self.broken:
                raise OSError(f"{name} is down.")
            return await hold(name) if hold else name

        return work

    def agent(self, name, *turns, **options):
        """It takes these turns in each frame, and then repeats the last results."""

        def respond(request):
            self.turns.append(name)
            if name in self.broken and request.messages[-1].role == "tool":
                raise ValueError(f"{name} is broken.")
            taken = sum(bool(message.tool_calls) for message in request.messages)
            results = [message.content for message in request.messages if message.role == "tool"]
            return turns[taken] if taken < len(turns) else " ".join(results)

        return Agent(name, model_client=ScriptedModel(respond), **options)

    def runs_of(self):
        assert all(len(set(keys)) == 1 for keys in self.keys.values())
        return {name: len(keys) for name, keys in self.keys.items()}


@pytest.fixture
def shop():
    return Shop()


async def failed(client, agent="desk", **options):
    handle = await client.agent(agent).start("Go.", correlation_id="run", **options)
    return await fault_of(handle)


async def resume(client, run="run"):
    async def has_failed():
        return (info := await client.runs.get(run)) and info.status == "failed"

    await eventually(has_failed)
    return await client.runs.resume(run)


def refund_desk(shop):
    tools = [shop.tool("refund", repeat_safe=False), *map(shop.tool, "abc")]
    peer = shop.agent("peer", [tool_call(name) for name in "abc"], tools=tools[1:])
    turns = tool_call("refund"), consult("peer")
    return [shop.agent("desk", *turns, tools=tools[:1], peers=[Messaging("peer")]), peer, *tools]


async def test_only_the_call_that_failed_runs_again_after_a_deploy(client, shop):
    shop.broken = {"b"}
    async with Worker(client, refund_desk(shop)):
        assert "b is down" in (await failed(client)).message
        assert "b is down" in (await fault_of(await resume(client))).message
    shop.broken = set()
    async with Worker(client, refund_desk(shop)):
        assert await output_of(await resume(client)) == "refund a b c"
    assert shop.runs_of() == {"refund": 1, "a": 1, "b": 3, "c": 1}
    assert shop.turns == ["desk", "desk", "peer", "peer", "desk"]


async def test_two_resumes_at_once_run_it_once(client, shop):
    shop.broken = {"b"}
    async with Worker(client, refund_desk(shop)):
        await failed(client)
    shop.broken = set()
    handles = await asyncio.gather(resume(client), resume(client))
    async with Worker(client, refund_desk(shop)):
        assert [await output_of(handle) for handle in handles] == ["refund a b c"] * 2
    assert shop.runs_of()["b"] == 2


@pytest.mark.parametrize("broken", ["desk", "peer"])
async def test_a_turn_that_failed_is_taken_again_with_the_results_once(client, shop, broken):
    shop.broken = {broken}
    async with Worker(client, refund_desk(shop)):
        await failed(client)
        shop.broken = set()
        result = await (await resume(client)).result(timeout=30)
    assert result.output == "refund a b c"
    assert set(shop.runs_of().values()) == {1}
    roles = [message.role for message in result.message_history.to_messages()]
    assert roles == ["user", *["assistant", "tool"] * 2, "assistant"]


@pytest.mark.parametrize("first", ["desk", "front"])
async def test_a_run_goes_on_behind_a_handoff(broker, client, shop, first):
    work = shop.tool("work")
    nodes = [
        shop.agent("front", consult("desk"), peers=[Messaging("desk")]),
        shop.agent("desk", hand_off("expert"), peers=[Handoff("expert")]),
        shop.agent("expert", tool_call("work"), tools=[work]),
        work,
    ]
    shop.broken = {"work"}
    async with Worker(client, nodes):
        await failed(client, first)
    shop.broken = set()
    for topic in [topic for topic in broker.specs if "expert" in topic]:
        broker.add_partitions(topic, 7)
    async with Worker(client, nodes):
        assert "work" in await output_of(await resume(client))
    assert shop.runs_of() == {"work": 2}
    assert shop.turns.count("desk") == 1


async def test_a_run_that_passed_its_deadline_while_a_peer_was_down_goes_on(client, shop):
    def ask(ctx):
        if ctx.callee_result:
            return ctx.callee_result.value
        return Call(topic_of("peer"), ctx.state, body="Go.")

    _, peer, *tools = refund_desk(shop)
    async with Worker(client, [node("desk", ask), *tools]):
        assert (await failed(client, deadline=0.5)).error_type == FaultTypes.DEADLINE_EXCEEDED
        handle = await resume(client)
        async with Worker(client, [peer]):
            assert await output_of(handle) == "a b c"
    assert shop.runs_of() == dict.fromkeys("abc", 1)


async def test_an_answer_that_came_after_its_caller_had_failed_is_counted(shop, monkeypatch):
    hold = Hold()
    middle = shop.agent("middle", consult("last"), peers=[Messaging("last")])
    last = Agent("last", model_client=ScriptedModel([hold.then("Done.")]))
    desk = shop.agent("desk", consult("middle"), peers=[Messaging("middle")])
    call = Outbox.call

    async def with_no_deadline_for_last(outbox, node, address, message):
        changes = {"deadline": None} if node == "middle" else {}
        return await call(outbox, node, address, message.model_copy(update=changes))

    monkeypatch.setattr(Outbox, "call", with_no_deadline_for_last)
    mesh = MemoryMesh(desk, middle, last)
    async with mesh as client:
        handle = await client.agent("desk").start("Go.", correlation_id="run", deadline=600)
        await hold.reached()
        await mesh.advance(601, patience=0.05)
        await fault_of(handle)
        hold.release()

        async def has_noted_it():
            entries = await records_in(client, "calf.journal.middle")
            return any(b"Done." in (entry.value or b"") for entry in entries)

        await eventually(has_noted_it)
        await output_of(await resume(client))
        answer = (await records_in(client, client.inbox_topic))[-1]
    assert wire.decode(answer.value).spent.turns == len(shop.turns) + 1 == 5


async def test_a_call_that_may_have_paid_is_not_run_again(client, shop):
    refund = shop.tool("refund", Hold(), repeat_safe=False, timeout=0.2)
    desk = shop.agent("desk", tool_call("refund"), tools=[refund])
    async with Worker(client, [desk, refund]):
        await failed(client)
        for _ in range(2):
            report = await fault_of(await resume(client))
            assert report.error_type == FaultTypes.DELIVERY_INTERRUPTED
        desk.on_tool_error(lambda call, ctx, report: "It was paid.")
        assert await output_of(await resume(client)) == "It was paid."
    assert shop.runs_of() == {"refund": 1}


async def test_a_call_that_is_not_safe_to_repeat_runs_if_it_never_did(client, shop):
    refund = shop.tool("refund", repeat_safe=False, timeout=1)
    async with Worker(client, [shop.agent("desk", tool_call("refund"), tools=[refund])]):
        await failed(client)
        async with Worker(client, [refund]):
            assert await output_of(await resume(client)) == "refund"
    assert shop.runs_of() == {"refund": 1}


async def test_an_approval_is_asked_for_again_unless_it_was_given(client, shop):
    work = shop.tool("work")
    desk = shop.agent("desk", tool_call("work"), tools=[work], permission=Interactive())
    shop.broken = {"work"}
    async with Worker(client, [desk, work]):
        await failed(client, deadline=1)
        await pending(client, 0)
        handle = await resume(client)
        await client.approvals.resolve((await pending(client))[0].id, Allow())
        await fault_of(handle)
        shop.broken = set()
        assert await output_of(await resume(client)) == "work"


async def test_an_old_request_that_lands_again_does_not_hide_the_new(broker, client, shop):
    work = shop.tool("work")
    desk = shop.agent("desk", tool_call("work"), tools=[work], permission=Interactive())
    async with Worker(client, [desk, work]):
        await failed(client, deadline=1)
        handle = await resume(client)
        await pending(client)
    old = broker.logs["calf.approvals", 0].records[0]
    broker.append(TopicPartition("calf.approvals", 0), old.key, old.value)
    await pending(client, 0)
    async with Worker(client, [desk, work]):
        await client.approvals.resolve((await pending(client))[0].id, Allow())
        assert await output_of(handle) == "work"


async def test_a_budget_counts_each_turn_once(client, shop):
    nodes = refund_desk(shop)
    shop.broken = {"b"}
    async with Worker(client, nodes):
        await failed(client, budget=Budget(max_turns=5))
        shop.broken = set()
        assert await output_of(await resume(client)) == "refund a b c"


async def test_a_custom_node_is_given_the_state_that_its_failed_step_was(client):
    broken = [True]

    def run(ctx):
        if not ctx.callee_results:
            return Call(topic_of("callee"), ctx.state)
        ctx.state.metadata += " and then the caller's"
        if broken:
            raise NodeFaultError("broken")
        return ctx.state.metadata

    callee = node("callee", lambda ctx: ReturnCall(State(metadata="the callee's")))
    async with Worker(client, [node("desk", run), callee]):
        await failed(client)
        broken.clear()
        assert await output_of(await resume(client)) == "the callee's and then the caller's"


async def test_a_triggered_run_still_publishes_its_result(broker, client, shop):
    work = shop.tool("work")
    options = {"subscribe_topics": "in", "publish_topic": "out", "prompt_from": lambda r: r.text()}
    shop.broken = {"work"}
    async with Worker(
        client, [shop.agent("desk", tool_call("work"), tools=[work], **options), work]
    ):
        await produce(client, "in", b"Go.")
        [fault] = await eventually(lambda: broker.logs["out", 0].records[:])
        shop.broken = set()
        assert await output_of(await resume(client, fault.key.decode())) == "work"
        await eventually(lambda: broker.logs["out", 0].end == 2)
    assert wire.decode(broker.logs["out", 0].records[1].value).parts[0].text == "work"


async def test_a_failed_frame_is_removed_after_a_week(broker, client, shop, live):
    def entries():
        return sum(b'"entry"' in value for value in live("calf.journal.peer").values())

    shop.broken = {"b"}
    async with Worker(client, refund_desk(shop)):
        await failed(client)
    async with Worker(client, refund_desk(shop)):
        assert entries()
    now = broker.now
    broker.now = lambda: now() + FAILED_FRAME_MEMORY
    async with Worker(client, refund_desk(shop)):
        await eventually(lambda: not entries())


async def test_a_try_that_a_kill_cut_off_is_not_run_again(broker, client, doomed, shop):
    hold, tries = Hold(), []

    @agent_tool(repeat_safe=False, retry=Retry(first_delay=0.01), timeout=100)
    async def refund() -> str:
        tries.append(len(tries))
        if len(tries) == 1:
            raise OSError("The bank is down.")
        return await hold("Paid.")

    async with Worker(client, [shop.agent("desk", tool_call("refund"), tools=[refund])]):
        async with doomed([refund]):
            handle = await client.agent("desk").start("Go.", correlation_id="run")
            await hold.reached()
        hold.release()
        await broker.clock.advance(101, 1)
        await fault_of(handle)
        handle = await resume(client)
        await eventually(lambda: broker.logs["tool.refund.input", 0].end == 2)
        async with Worker(client, [refund]):
            assert (await fault_of(handle)).error_type == FaultTypes.DELIVERY_INTERRUPTED
    assert len(tries) == 2


async def test_a_cancel_gives_a_failed_run_up(client, shop, live):
    shop.broken = {"b"}
    async with Worker(client, refund_desk(shop)):
        await failed(client)
        connection = connection_of(client)
        before = await failed_run(connection, "run")
        await client.cancel("run")
        await eventually(lambda: b'"entry"' not in b"".join(live("calf.journal.desk").values()))
        with pytest.raises(RunNotResumableError, match="cancelled after it failed"):
            await resume(client)
        with patch("calfkit_client.runs.catalog.failed_run", return_value=before):
            too_late = await resume(client)
        assert (await fault_of(too_late)).error_type == FaultTypes.RUN_NOT_RESUMABLE


async def test_a_record_that_was_given_up_unread_is_resumed_with_its_prompt(
    client, doomed, scripted
):
    hold = Hold()
    options = {"subscribe_topics": "in", "prompt_from": lambda record: record.text()}
    desk = scripted("desk", lambda request: hold(request.messages[-1].content), **options)
    for count in (1, 2, 3):
        async with doomed([desk]):
            if count == 1:
                await produce(client, "in", b"Go.")
            await hold.reached(count)
    hold.release()
    async with Worker(client, [desk]):
        [run] = await eventually(lambda: client.runs.list(status="failed"))
        assert await output_of(await resume(client, run.correlation_id)) == "Go."

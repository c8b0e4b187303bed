"""One bad run harms no other."""

import json
import tracemalloc

import pytest

from calfkit import Agent, FaultTypes, Worker, agent_tool
from calfkit.models import Call
from calfkit.testing import ScriptedModel, tool_call
from calfkit_core import limits
from calfkit_core.formats.wire import CallMessage
from calfkit_worker.services.outbox import Outbox
from calfkit_worker.testing.transport import MemoryTransport
from harness import eventually
from harness.authoring import node, topic_of
from harness.control import Hold, fault_of, output_of, produce, results_in

MEGABYTE = "x" * 2**20


@pytest.fixture
def memory():
    """Gives the bytes held now, and the most that were held."""
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


@pytest.mark.parametrize("value", ["[" * 300 + "]" * 300, '"\\ud83d"', "9" * 5000])
async def test_an_entry_that_cannot_be_read_fails_only_its_own_run(broker, client, desk, value):
    agent, pay = desk()
    async with Worker(client, [agent]):
        bad, good = [await client.agent("desk").start("Pay.", deps={"n": n}) for n in (111, 222)]
        await eventually(lambda: len(broker.logs["tool.pay.input", 0].records) == 2)
    for record in broker.logs["calf.journal.desk", 0].records:
        record.value = record.value and record.value.replace(b'"n":111', b'"n":' + value.encode())
    async with Worker(client, [agent, pay]):
        assert await output_of(good) == "Done."
        assert (await fault_of(bad)).error_type == FaultTypes.DELIVERY_UNDECODABLE


async def test_a_step_that_cannot_be_written_fails_only_its_own_run(client):
    hold = Hold()

    async def run(ctx):
        if ctx.correlation_id == "bystander":
            return await hold("served")
        ctx.state.temp_instructions = "\ud83d"
        return "done"

    async with Worker(client, [node("desk", run)], max_workers=2):
        bystander = await client.agent("desk").start("go", correlation_id="bystander")
        await hold.reached()
        bad = await client.agent("desk").start("bad")
        assert "surrogate" in (await fault_of(bad)).message
        hold.release()
        assert (await output_of(bystander), hold.entered) == ("served", 1)


async def test_a_wide_fan_out_of_large_deps_is_not_held_in_memory_at_once(
    client, monkeypatch, memory
):
    sent, send = [], MemoryTransport.send

    async def count_calls(self, topic, key, value, **options):
        if topic != topic_of("callee"):
            return await send(self, topic, key, value, **options)
        await self.travel()
        return sent.append(len(value))

    monkeypatch.setattr(MemoryTransport, "send", count_calls)
    fan = node("fan", lambda ctx: [Call(topic_of("callee"), ctx.state)] * 200)
    async with Worker(client, [fan]):
        await client.agent("fan").start("go", deps={"catalogue": MEGABYTE})
        await eventually(lambda: len(sent) == 200)
    assert sum(sent) > 200 * 2**20
    assert memory()[1] < 40 * 2**20


async def test_runs_that_wait_for_a_tool_are_not_held_in_memory(broker, client, desk, memory):
    agent, _ = desk()
    async with Worker(client, [agent]):
        for count in range(1, 41):
            call = CallMessage(correlation_id=f"{count}", frame_id=f"{count}", body=MEGABYTE)
            broker.append((topic_of("desk"), 0), b"key", call.encode())
            await eventually(lambda n=count: broker.logs["tool.pay.input", 0].end == n)
            for log in broker.logs.values():
                log.records.clear()  # The broker's memory is not the worker's.
        assert memory()[0] < 15 * 2**20


async def test_calls_that_wait_for_their_runs_turn_hold_up_no_other_run(client):
    hold, order = Hold(), {}

    @agent_tool
    async def work(ctx, number: int) -> str:
        order.setdefault(ctx.correlation_id, []).append(number)
        return await hold("done") if number >= 0 else "done"

    def respond(request):
        if results_in(request):
            return "Done."
        numbers = json.loads(request.messages[-1].content)
        return [tool_call("work", number=number) for number in numbers]

    agent = Agent("desk", model_client=ScriptedModel(respond), tools=[work])
    async with Worker(client, [agent, work], max_workers=16):
        gateway = client.agent("desk")
        wide = [await gateway.start(json.dumps([*range(100)])) for _ in range(3)]
        await hold.reached(3)
        assert await output_of(await gateway.start("[-1]")) == "Done."
        assert hold.entered == 3
        hold.release()
        assert [await output_of(handle) for handle in wide] == ["Done."] * 3
    assert [order[handle.correlation_id] for handle in wide] == [[*range(100)]] * 3


async def test_a_reply_that_is_slow_to_send_holds_no_slot(client, monkeypatch):
    hold, reply = Hold(), Outbox.reply

    async def slowly(self, name, address, message):
        if message.correlation_id.startswith("slow"):
            await hold()
        await reply(self, name, address, message)

    monkeypatch.setattr(Outbox, "reply", slowly)
    async with Worker(client, [node("desk", lambda ctx: "done")], max_workers=1):
        for number in range(10):
            await client.agent("desk").send("go", correlation_id=f"slow{number}")
        await hold.reached(10)
        assert await output_of(await client.agent("desk").start("go")) == "done"
        hold.release()


async def test_records_wait_while_a_node_has_no_room_for_their_runs(
    broker, client, desk, keys, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_OPEN_FRAMES", 3)
    agent, pay = desk(subscribe_topics="orders", prompt_from=lambda record: record.text())
    async with Worker(client, [agent]):
        for _ in range(10):
            await produce(client, "orders", b"Pay.")
        await eventually(lambda: broker.logs["agent.desk.private.input", 0].end == 10)
        await eventually(lambda: broker.logs["tool.pay.input", 0].end == 3)
        async with Worker(client, [pay]):
            await eventually(lambda: len(keys) == 10)

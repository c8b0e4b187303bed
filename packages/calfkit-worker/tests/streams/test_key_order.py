import asyncio
import json
import random

import pytest
from pydantic_ai.exceptions import ModelHTTPError

from calfkit import (
    Agent,
    Allow,
    Handoff,
    Interactive,
    Messaging,
    Retry,
    Worker,
    agent_tool,
    consumer,
)
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import replay
from calfkit_core import limits
from harness import eventually
from harness.control import consult, hand_off, output_of, pending, results_in
from harness.nodes.streams import Overlaps, Shop, ids, labeller, prompt_in, refunds


async def settled(client, shop):
    """Whatever was free to run has had the time that a run of another key takes."""
    before = len(shop.labels().get("z", []))
    shop.order(f"z{before}")
    await eventually(lambda: len(shop.labels().get("z", [])) > before)


async def test_records_of_a_key_run_one_after_another_tools_included(either_wait):
    overlaps, dice = Overlaps(), random.Random(1)

    @agent_tool
    async def look_up() -> str:
        await asyncio.sleep(dice.random() / 200)
        return "found"

    async def respond(request):
        if not results_in(request):
            overlaps.enter(prompt_in(request)[0])
            return tool_call("look_up")
        overlaps.leave(prompt_in(request)[0])
        return "ok"

    async with MemoryMesh(labeller(respond, tools=[look_up]), look_up) as client:
        shop = Shop(client)
        shop.order(*(f"{key}{n}" for n in range(8) for key in "abcd"))
        await shop.published(32)
    assert shop.labels() == {key: ids(key, 8) for key in "abcd"}
    assert overlaps.most == dict.fromkeys("abcd", 1)


@pytest.mark.parametrize(
    ("orders", "keyed", "options"),
    [("abc", True, {}), ("aaa", False, {}), ("aaa", True, {"ordered": False})],
)
async def test_other_keys_no_key_and_ordered_false_run_together(hold, orders, keyed, options):
    async with MemoryMesh(labeller(hold.then("ok"), **options)) as client:
        shop = Shop(client)
        shop.order(*orders, keyed=keyed)
        await hold.reached(3)
        hold.release()
        records = await shop.published(3)
    assert sorted(r.key or b"" for r in records) == [o.encode() if keyed else b"" for o in orders]


async def test_other_keys_go_on_while_hundreds_wait_behind_a_person(refund):
    desk = labeller(refunds("a0"), tools=[refund], permission=Interactive())
    async with MemoryMesh(desk, refund) as client:
        shop = Shop(client)
        shop.order(*ids("a", 300), *"bcdefghijklmnopq")
        [asked] = await pending(client)
        await shop.published(16)
        assert "a" not in shop.labels()
        await client.approvals.resolve(asked.id, Allow())
        await shop.published(316)
    assert shop.labels()["a"] == ids("a", 300)


async def test_backlog_of_a_stuck_key_is_read_only_so_far(hold, small_buffers, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORDS_AHEAD", 10)
    monkeypatch.setattr("calfkit_worker.triggers.forwarder._SLICE", 2)

    def respond(request):
        return "Over." if prompt_in(request) == "Direct" else hold("ok")

    async with MemoryMesh(labeller(respond)) as client:
        shop = Shop(client)
        shop.order(*ids("a", 60))
        await eventually(lambda: len(shop.records("agent.desk.private.input")) >= 10)
        for _ in range(10):
            assert await output_of(await client.agent("desk").start("Direct")) == "Over."
        forwarded = [r for r in shop.records("agent.desk.private.input") if r.key == b"a"]
        assert len(forwarded) <= 20
        hold.release()
        await shop.published(60)
    assert shop.labels() == {"a": ids("a", 60)}


async def test_key_is_held_until_the_agent_that_took_over_has_answered(hold, either_wait):
    def respond(request):
        return hand_off("expert") if prompt_in(request) == "a0" else "ok"

    expert = Agent("expert", model_client=ScriptedModel(hold.then("rare")), publish_topic="labels")
    async with MemoryMesh(labeller(respond, peers=[Handoff("expert")]), expert) as client:
        shop = Shop(client)
        shop.order("a0", "a1", "a2")
        await hold.reached()
        await settled(client, shop)
        assert "a" not in shop.labels()
        hold.release()
        records = await shop.published(4)
    labels = [json.loads(record.value)["label"] for record in records if record.key == b"a"]
    assert labels == ["rare", "ok", "ok"]
    assert len(shop.records()) == 4


async def test_consult_that_comes_back_does_not_wait_for_its_own_key():
    def desk(request):
        is_first = prompt_in(request) == "a0" and not results_in(request)
        return consult("expert") if is_first else "ok"

    def expert(request):
        return "fine" if results_in(request) else consult("desk", "And you?")

    nodes = (
        labeller(desk, peers=[Messaging("expert")], publish_as=lambda ctx: {"id": "any"}),
        Agent("expert", model_client=ScriptedModel(expert), peers=[Messaging("desk")]),
    )
    async with MemoryMesh(*nodes) as client:
        shop = Shop(client)
        shop.order("a0", "a1")
        await eventually(lambda: len(shop.labels().get("a", [])) == 2)


async def test_key_is_held_through_a_retry(either_wait):
    failures = [ModelHTTPError(500, "scripted")]

    def respond(request):
        if prompt_in(request) == "a0" and failures:
            raise failures.pop()
        return "ok"

    mesh = MemoryMesh(labeller(respond, retry=Retry(first_delay=50)))
    async with mesh as client:
        shop = Shop(client)
        shop.order("a0", "a1", "a2")
        await eventually(lambda: not failures)
        await settled(client, shop)
        assert "a" not in shop.labels()
        await mesh.advance(100)
        await shop.published(4)
    assert shop.labels()["a"] == ids("a", 3)


async def test_prompt_from_sees_a_record_only_in_its_turn_and_may_skip_or_refuse_it(
    hold, either_wait
):
    seen = []

    async def prompt_from(record):
        seen.append(record.text())
        return {"a1": None, "a2": object()}.get(record.text(), record.text())

    def respond(request):
        return hold("a0") if prompt_in(request) == "a0" else prompt_in(request)

    desk = labeller(respond, prompt_from=prompt_from, publish_as=lambda ctx: {"id": ctx.output})
    async with MemoryMesh(desk) as client:
        shop = Shop(client)
        shop.order(*ids("a", 5))
        await hold.reached()
        await settled(client, shop)
        assert seen == ["a0", "z0"]
        hold.release()
        await shop.published(4)
        [letter] = await shop.dead_letters()
    assert shop.labels()["a"] == ["a0", "a3", "a4"]
    assert (letter.record.value, letter.is_replayable) == (b"a2", True)


async def test_cancel_frees_the_key_though_its_tool_never_answers(refund):
    async with MemoryMesh(labeller(refunds("a0"), tools=[refund])) as client:
        shop = Shop(client)
        shop.order("a0", "a1")
        [run] = await eventually(lambda: client.runs.list(status="waiting"))
        await client.cancel(run.correlation_id)
        await shop.published(1)
        assert await shop.dead_letters(0) == []
    assert shop.labels() == {"a": ["a1"]}


@pytest.mark.parametrize("again", ["replay", "resume"])
async def test_failed_record_frees_its_key_and_runs_again_only_when_the_key_is_free(hold, again):
    failures, asked = [KeyError("no such order")], []

    def respond(request):
        asked.append(prompt_in(request))
        if failures:
            raise failures.pop()
        return hold("ok") if prompt_in(request) == "a1" else "ok"

    async with MemoryMesh(labeller(respond)) as client:
        shop = Shop(client)
        shop.order("a0", "a1")
        await hold.reached()
        [letter] = await shop.dead_letters()
        if again == "replay":
            await replay(connection_of(client).transport, letter)
        else:
            [run] = await eventually(lambda: client.runs.list(status="failed"))
            await client.runs.resume(run.correlation_id)
        await settled(client, shop)
        assert asked == ["a0", "a1", "z0"]
        hold.release()
        await shop.published(3)
    assert shop.labels()["a"] == ["a1", "a0"]


async def test_order_outlasts_a_restart(refund, either_wait):
    nodes = [labeller(refunds("a0"), tools=[refund], permission=Interactive()), refund]
    async with MemoryMesh() as client:
        shop = Shop(client)
        async with Worker(client, nodes):
            shop.order(*ids("a", 4))
            [asked] = await pending(client)
            await settled(client, shop)
        shop.order("a4", "a5")
        async with Worker(client, nodes):
            await settled(client, shop)
            assert "a" not in shop.labels()
            await client.approvals.resolve(asked.id, Allow())
            await shop.published(8)
    assert shop.labels()["a"] == ids("a", 6)


async def test_chained_agent_and_a_consumer_keep_the_key_and_its_order():
    dice, seen = random.Random(2), []

    async def slowly(value):
        await asyncio.sleep(dice.random() / 100)
        return value

    @consumer(subscribe_topics="checked")
    async def sink(ctx):
        seen.append(await slowly(ctx.deps["id"]))

    check = labeller(
        lambda request: slowly("fine"),
        "check",
        subscribe_topics="labels",
        prompt_from=None,
        publish_topic="checked",
        publish_as=None,
    )
    async with MemoryMesh(labeller(publish_as=None), check, sink) as client:
        shop = Shop(client)
        shop.order(*ids("a", 12))
        await eventually(lambda: len(seen) == 12)
    assert seen == ids("a", 12)
    assert {record.key for record in shop.records() + shop.records("checked")} == {b"a"}


def test_ordered_takes_only_a_boolean():
    with pytest.raises(TypeError, match="True or False"):
        labeller(ordered="customer")

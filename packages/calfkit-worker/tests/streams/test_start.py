import json
from datetime import date

import pytest

from calfkit import Agent, Handoff, Start, Worker, agent_tool
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from harness import eventually
from harness.control import hand_off, output_of, results_in
from harness.nodes.streams import Shop, ids, labeller, prompt_in


def in_conversation(name):
    def prompt_from(record):
        return Start(record.text(), deps={"id": record.text()}, conversation=name(record.text()))

    return prompt_from


def recount(request):
    return " ".join(message.content for message in request.messages if message.role == "user")


def outputs(records):
    return [json.loads(record.value)["label"] for record in records]


async def test_deps_reach_tools_and_not_the_model():
    @agent_tool
    async def whose(ctx) -> str:
        return ctx.deps["customer"]

    def respond(request):
        assert "Ada" not in str(request.messages[0])
        return results_in(request)[0] if results_in(request) else tool_call("whose")

    def prompt_from(record):
        return Start({"order": record.text()}, deps={"id": "a0", "customer": "Ada"})

    async with MemoryMesh(
        labeller(respond, tools=[whose], prompt_from=prompt_from), whose
    ) as client:
        shop = Shop(client)
        shop.order("a0")
        assert outputs(await shop.published(1)) == ["Ada"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"deps": ["a"]}, "deps must be a dict"),
        ({"deps": {"day": date(2020, 1, 1)}}, "deps['day'] is of type date"),
        ({"conversation": ""}, "conversation"),
        ({"conversation": 7}, "conversation"),
    ],
)
async def test_bad_start_is_a_dead_letter_that_says_why(options, words):
    async with MemoryMesh(labeller(prompt_from=lambda _: Start("Go.", **options))) as client:
        shop = Shop(client)
        shop.order("a0")
        [letter] = await shop.dead_letters()
    assert words in letter.cause.report.message
    assert (letter.record.value, shop.records()) == (b"a0", [])


async def test_records_are_turns_of_the_conversation_that_a_client_has_too(either_wait):
    desk = labeller(recount, prompt_from=in_conversation(lambda order: "customer-7"))
    async with MemoryMesh(desk) as client:
        shop, chat = Shop(client), client.agent("desk").conversation("customer-7")
        shop.order(*ids("a", 3))
        assert outputs(await shop.published(3)) == ["a0", "a0 a1", "a0 a1 a2"]
        assert await output_of(await chat.start("Hi", deps={"id": "Hi"})) == "a0 a1 a2 Hi"
        assert len(await chat.history()) == 8
        await chat.erase()
        shop.order("a3")
        records = await shop.published(5)
    assert outputs(r for r in records if r.key == b"a")[-1] == "a3"
    assert shop.labels()["a"] == ids("a", 4)


async def test_key_keeps_its_order_across_conversations(hold):
    def respond(request):
        return hold("ok") if prompt_in(request) == "a0" else "ok"

    prompt_from = in_conversation(lambda order: None if order == "a2" else order)
    async with MemoryMesh(labeller(respond, prompt_from=prompt_from)) as client:
        shop = Shop(client)
        shop.order(*ids("a", 3))
        await hold.reached()
        shop.order("z0")
        await shop.published(1)
        hold.release()
        await shop.published(4)
    assert shop.labels() == {"a": ids("a", 3), "z": ["z0"]}


async def test_answer_of_an_agent_that_took_over_is_published_and_remembered():
    def respond(request):
        return hand_off("expert") if prompt_in(request) == "a0" else "ok"

    desk = labeller(respond, peers=[Handoff("expert")], prompt_from=in_conversation(lambda _: "c"))
    async with MemoryMesh(desk, Agent("expert", model_client=ScriptedModel(["rare"]))) as client:
        shop = Shop(client)
        shop.order("a0", "a1")
        assert outputs(await shop.published(2)) == ["rare", "ok"]
        assert "rare" in str(list(await client.agent("desk").conversation("c").history()))


async def test_failed_turn_is_one_dead_letter_and_can_be_resumed():
    desk = labeller([KeyError("x"), "ok"], prompt_from=in_conversation(lambda _: "c"))
    async with MemoryMesh(desk) as client:
        shop = Shop(client)
        shop.order("a0")
        [letter] = await shop.dead_letters()
        [run] = await eventually(lambda: client.runs.list(status="failed"))
        assert await output_of(await client.runs.resume(run.correlation_id)) == "ok"
        await shop.published(1)
        assert len(await client.agent("desk").conversation("c").history()) == 2
    assert (letter.record.value, shop.labels()) == (b"a0", {"a": ["a0"]})


async def test_resumes_that_wait_for_one_key_leave_room_for_its_holders_turn(small_buffers):
    desk = labeller([KeyError("x")] * 12 + ["ok"] * 12, prompt_from=in_conversation(str))

    async def all_failed():
        return len(runs := await client.runs.list(status="failed")) == 12 and runs

    async with MemoryMesh() as client:
        async with Worker(client, [desk]):
            shop = Shop(client)
            for number in range(12):
                shop.order(f"a{number}")
            runs = await eventually(all_failed)
        handles = [await client.runs.resume(run.correlation_id) for run in runs]
        async with Worker(client, [desk]):
            assert [await output_of(handle) for handle in handles] == ["ok"] * 12

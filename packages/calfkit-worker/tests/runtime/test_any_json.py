"""Arbitrary JSON, wherever a run takes a value."""

import json
import logging
import random
from contextlib import suppress

import pytest
from pydantic_ai.messages import ToolCallPart

from calfkit import Agent, FaultTypes, NodeFaultError, Worker, agent_tool
from calfkit.testing import ScriptedModel, tool_call
from harness import eventually
from harness.control import Hold, output_of

TEXTS = [
    "",
    "\x00",
    "a\x00b",
    "\ud83d",
    "\ude00\ud83d",
    "😀",
    "\uffff",
    "\\",
    '"',
    "\n",
    "é" * 9999,
]
NUMBERS = [0, -1, 2**63, -(2**64), 10**400, 10**4200, 1e308, 5e-324, float("nan"), float("inf")]
DEPTHS = [1, 63, 64, 65, 150, 160, 199, 200, 400]
PLACES = ["prompt", "deps", "arguments", "result", "text"]
RUNS = 40


def any_json(chance, depth=0):
    match chance.randrange(5 if depth < 3 else 2):
        case 0:
            return chance.choice(TEXTS)
        case 1:
            return chance.choice([*NUMBERS, None, True])
        case 2:
            return [any_json(chance, depth + 1) for _ in range(chance.randrange(3))]
        case 3:
            return {chance.choice(TEXTS): any_json(chance, depth + 1) for _ in range(2)}
    value = any_json(chance, 3)
    for _ in range(chance.choice(DEPTHS)):
        value = chance.choice([[value], {"k": value}])
    return value


def as_text(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def mesh_for(place, values, hold):
    """Each run calls `echo`, and then waits for `later`, which is served after a restart."""

    def value_at(wanted, run, plain):
        return values[run] if place == wanted and run in values else plain

    @agent_tool
    async def echo(ctx, value: object) -> object:
        return value_at("result", ctx.correlation_id, value)

    @agent_tool
    async def later() -> str:
        return "later"

    def respond(request):
        run = request.instructions.split()[-1]
        if run == "bystander":
            return hold("Served.")
        text = as_text(value_at("text", run, "")) + " Done."
        arguments = json.dumps({"value": value_at("arguments", run, 1)})
        turns = [text, ToolCallPart("echo", arguments)], tool_call("later"), text
        return turns[min(sum(m.role == "assistant" for m in request.messages), 2)]

    desk = Agent("desk", model_client=ScriptedModel(respond), tools=[echo, later])
    desk.instructions(lambda ctx: ctx.correlation_id)
    return desk, echo, later


async def ending_of(handle):
    try:
        await handle.result(timeout=60)
    except NodeFaultError as error:
        return error.report.error_type
    return "result"


@pytest.mark.parametrize("place", PLACES)
async def test_each_run_ends_and_harms_no_other(broker, client, caplog, place):
    chance, hold, handles = random.Random(place), Hold(), []
    values = {f"run{number}": any_json(chance) for number in range(RUNS)}
    desk, echo, later = mesh_for(place, values, hold)

    async def all_wait_or_have_ended():
        waiting = {record.key.decode() for record in broker.logs["tool.later.input", 0].records}
        inbox = broker.logs[client.inbox_topic, 0].records
        ended = {r.key.decode() for r in inbox if json.loads(r.value)["kind"] == "reply"}
        return {handle.correlation_id for handle in handles} <= waiting | ended

    async with Worker(client, [desk, echo], max_workers=8):
        gateway = client.agent("desk")
        bystander = await gateway.start("Go.", correlation_id="bystander")
        for run, value in values.items():
            prompt = as_text(value) + "." if place == "prompt" else "Go."
            deps = {"value": value} if place == "deps" else None
            with suppress(ValueError, TypeError):  # It is refused at once, and no run begins.
                handles.append(await gateway.start(prompt, deps=deps, correlation_id=run))
        await eventually(all_wait_or_have_ended)
        hold.release()
        assert (await output_of(bystander), hold.entered) == ("Served.", 1)
    async with Worker(client, [desk, echo, later], max_workers=8):
        endings = [await ending_of(handle) for handle in handles]
    assert endings.count("result") >= 5
    assert FaultTypes.DELIVERY_UNDECODABLE not in endings
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    journal = broker.logs["calf.journal.desk", 0].records
    assert sum(r.key.startswith(b"claim") and bool(r.value) for r in journal) <= 3

import json
import logging
import random

import pytest
from pydantic_core import to_json

from calfkit import (
    Deny,
    Handoff,
    Interactive,
    Messaging,
    NodeFaultError,
    ToolAllowlist,
    Worker,
)
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.broker.transport import TopicPartition
from calfkit_core.exceptions import ForbiddenTopicError
from calfkit_worker.runtime import host
from calfkit_worker.testing.transport import MemoryTransport
from harness import eventually
from harness.control import (
    consult,
    fault_of,
    hand_off,
    neighbour,
    output_of,
    pending,
    produce,
    records_in,
)

INDEX = ("calf.runs", "calf.runs.steps")


async def rows_of(client):
    return [record for topic in INDEX for record in await records_in(client, topic)]


@pytest.fixture
def on_row(monkeypatch):
    """Has every write to the index pass through a function first."""

    def on_row(intercept):
        send = MemoryTransport.send

        async def intercepted(self, topic, *args, **options):
            if topic in INDEX:
                await intercept(topic)
            return await send(self, topic, *args, **options)

        monkeypatch.setattr(MemoryTransport, "send", intercepted)

    return on_row


async def test_rows_hold_no_text_of_a_run_but_a_short_error_without_secrets(scripted, refund, hold):
    hold.release()
    error = f"No refund with api_key=sk-{'a' * 30}. " + "Why not? " * 99 + "PRIVATE"
    turns = [
        ["PRIVATE aside", tool_call("refund", order="PRIVATE"), tool_call("PRIVATE_tool")],
        consult("billing", "PRIVATE question"),
        NodeFaultError("billing.no", message=error, details={"card": "PRIVATE"}),
    ]
    policy = ToolAllowlist({"message_agent"}, fallback=Interactive())
    desk = scripted("desk", turns, tools=[refund], peers=[Messaging("billing")], permission=policy)
    async with MemoryMesh(desk, scripted("billing", ["PRIVATE answer"]), refund) as client:
        handle = await client.agent("desk").start("PRIVATE prompt", deps={"PRIVATE": "PRIVATE"})
        [approval] = await pending(client)
        await client.approvals.resolve(approval.id, Deny("PRIVATE reason"))
        await fault_of(handle)
        run = await client.runs.get(handle.correlation_id)
        rows = await rows_of(client)
    assert len(rows) >= 4
    assert not [row.value for row in rows if b"PRIVATE" in row.value or b"sk-a" in row.value]
    assert run.error_type == "billing.no" and len(run.error_message) == 200
    assert run.error_message.startswith("No refund with api_key=[redacted]")


async def test_rows_in_any_order_and_repeated_give_the_same_runs(
    scripted, desk, refund, hold, until, broker_of
):
    triage = scripted("triage", lambda request: hand_off("front"), peers=[Handoff("front")])

    def ask(request):
        if (prompt := request.messages[0].content) == "Fail":
            raise KeyError(prompt)
        return (
            "Done."
            if request.messages[-1].role == "tool" and len(request.messages) > 3
            else (consult("billing" if prompt == "Wait" else "desk", prompt))
        )

    front = scripted("front", ask, peers=[Messaging("desk"), Messaging("billing")])
    async with MemoryMesh(triage, front, desk(), desk("billing", tools=[refund]), refund) as client:
        for prompt in "Hello", "Fail", "Wait":
            await client.agent("triage").send(prompt, correlation_id=prompt)
        await until(client, "Hello", status="completed")
        await until(client, "Wait", waiting_for=("agent billing", "tool refund"))
        await until(client, "Fail", status="failed")
        await fault_of(await client.runs.resume("Fail"))
        expected, broker = await client.runs.list(), broker_of(client)
        rows = await rows_of(client)
        for seed in range(10):
            for topic in INDEX:
                broker.remake(topic)
            chance = random.Random(seed)
            for row in chance.sample(rows * 2, 2 * len(rows)):
                broker.append(TopicPartition(row.topic, 0), row.key, row.value)
            found = await client.runs.list()
            assert sorted(found, key=repr) == sorted(expected, key=repr), seed
        hold.release()


async def test_an_id_that_is_used_again_takes_the_place_of_its_failure(desk, skip):
    async with MemoryMesh(desk()) as client:
        await fault_of(await client.agent("desk").start("Fail", correlation_id="daily"))
        skip(client, 20 * 86400)
        await client.agent("desk").execute("Hello")
        # As a worker would write it, once it had forgotten the first.
        failed, later = [json.loads(row.value) for row in await records_in(client, "calf.runs")]
        start = failed["start"] | {"at": later["start"]["at"]}
        again = later | {"correlation_id": "daily", "start": start}
        await produce(client, "calf.runs", to_json(again), b"daily")
        assert await client.runs.list(status="failed") == []
        assert (await client.runs.get("daily")).status == "completed"


async def test_no_call_or_reply_waits_for_its_row(desk, on_row, hold):
    on_row(lambda topic: hold())
    async with MemoryMesh(desk()) as client:
        assert (await client.agent("desk").execute("Hello", timeout=30)).output == "Re: Hello"
        assert await client.runs.list(status="completed") == []
        hold.release()
        await eventually(lambda: client.runs.list(status="completed"))


async def test_a_row_that_a_stop_cut_off_is_sent_by_the_next_worker(
    desk, on_row, hold, until, monkeypatch
):
    agent = desk()
    monkeypatch.setattr(host, "DRAIN_SECONDS", 0)
    on_row(lambda topic: hold())
    async with MemoryMesh(desk("other")) as client:
        async with Worker(client, [agent]):
            await client.agent("desk").execute("Hello", correlation_id="run")
        hold.release()
        assert await client.runs.list(status="completed") == []
        async with Worker(client, [agent]):
            await until(client, "run", status="completed")
    assert len(agent.asked) == 1


async def test_a_worker_that_may_not_write_warns_once_and_starts_when_it_may(
    desk, on_row, skip, caplog
):
    refused = []

    async def refuse(topic):
        if refused != ["granted"]:
            refused.append(topic)
            raise ForbiddenTopicError([topic], "This user may not write it.")

    on_row(refuse)
    async with MemoryMesh(desk("other")) as client, Worker(client, [desk()]) as worker:
        for _ in range(10):
            assert await output_of(await client.agent("desk").start("Hello")) == "Re: Hello"
        [warning] = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
        assert "'calf.runs' and 'calf.runs.steps'" in warning
        assert worker.health().ready and worker.health().problems == [warning]
        assert len(refused) <= 4

        refused[:] = ["granted"]
        skip(client, 61)
        await client.agent("desk").execute("Hello")
        await eventually(lambda: client.runs.list(status="completed"))
        assert worker.health().problems == []


async def test_rows_that_the_broker_has_dropped_are_forgotten(desk, broker_of):
    async with MemoryMesh(desk()) as client:
        broker = broker_of(client)
        for lose in (lambda topic: broker.expire(TopicPartition(topic, 0)), broker.delete):
            await client.agent("desk").execute("Hello")
            assert len(await client.runs.list()) == 1
            for topic in INDEX:
                lose(topic)
            assert await client.runs.list() == []
        await client.agent("desk").execute("Hello", correlation_id="afterwards")
        await eventually(lambda: client.runs.get("afterwards"))


async def test_rows_that_cannot_be_read_hide_no_others(desk, caplog):
    async with MemoryMesh(desk()) as client:
        await client.agent("desk").execute("Hello", correlation_id="run")
        [good] = [json.loads(row.value) for row in await records_in(client, "calf.runs")]
        other = good | {"correlation_id": "other"}
        bent = [
            *(
                other | {field: value}
                for field in good
                for value in ([], 1e300, {"at": {}})
                if field != "step"
            ),
            other | {"v": 3},
            other | {"start": good["start"] | {"at": 1e18}},
            other | {"start": good["start"] | {"agent": "\ud83d"}},
        ]
        for value in (
            None,
            b"",
            b"[]",
            b"\xff",
            b"[" * 9999,
            *(json.dumps(b).encode() for b in bent),
        ):
            for topic in INDEX:
                await produce(client, topic, value, b"other")
        async with neighbour(client) as cold:
            assert "run" in [run.correlation_id for run in await cold.runs.list()]
            assert (await cold.runs.get("run")).status == "completed"
    assert caplog.text.count("cannot be read") == 1

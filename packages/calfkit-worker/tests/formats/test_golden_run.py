"""Finishes a run from the topics that version 1.0.0 left half way through it.

`order-6` has ended. In `order-7`, `desk` has had a turn with one call, then a restart, and then a
turn with four: `lookup` has answered, `refund` waits for a person, and `stock` and `expert` have
had no worker. Some of the journal's values are in chunks.
"""

import json
from collections import defaultdict

import pytest

from calfkit import (
    Agent,
    Allow,
    FaultTypes,
    Messaging,
    Worker,
    agent_tool,
)
from calfkit.exceptions import TopicConfigError
from calfkit.testing import ScriptedModel
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters
from harness.control import fault_of, output_of, pending, results_in, tables_empty
from harness.samples.golden import client_of

JOURNAL = "calf.journal.desk"


@pytest.fixture
def records(golden):
    return golden("mid-run.v1.jsonl")


class Shop:
    def __init__(self, records):
        self.ran = ran = []

        @agent_tool
        async def lookup(order: int) -> str:
            ran.append(("lookup", order))
            return "looked up again"

        @agent_tool
        async def stock(ctx, item: str) -> str:
            ran.append(("stock", item, ctx.deps["tenant"], ctx.idempotency_key))
            return "3 left"

        @agent_tool(repeat_safe=False)
        async def refund(ctx, amount: int) -> str:
            ran.append(("refund", amount, ctx.deps["tenant"], ctx.idempotency_key))
            return "refunded"

        tools, peers = [lookup, stock, refund], [Messaging("expert")]
        self.model = ScriptedModel(["All done."])
        desk = Agent("desk", model_client=self.model, tools=tools, peers=peers)
        expert = Agent("expert", model_client=ScriptedModel(["It is covered."]))
        self.client = client_of(records)
        self.worker = Worker(self.client, [desk, expert, *tools])


def values_in(records):
    """Group the records by the JSON value that they hold, which in a journal may take several."""
    values = defaultdict(list)
    for record in records:
        if record["value"] and not record["key"].startswith("claim."):
            in_journal = record["topic"].startswith("calf.journal.")
            name = record["key"].rsplit(".", 2)[0] if in_journal else record["offset"]
            values[record["topic"], name].append(record)
    return [(json.loads("".join(r["value"] for r in some)), some) for some in values.values()]


def edit(records, change):
    for value, chunks in values_in(records):
        text = json.dumps(change(value))
        for chunk in chunks[:-1]:
            chunk["value"], text = text[0], text[1:]
        chunks[-1]["value"] = text
    return records


def compacted(records):
    latest = {(record["topic"], record["key"]): record for record in records}
    last = {record["topic"]: record for record in records}
    return [
        record
        for record in records
        if not record["topic"].startswith("calf.")
        or record is last[record["topic"]]
        or (record is latest[record["topic"], record["key"]] and record["value"])
    ]


@pytest.mark.parametrize("form", ["as written", "compacted", "with unknown fields"])
async def test_the_run_ends_with_nothing_repeated(form, records, extended):
    if form == "compacted":
        records = compacted(records)
    elif form == "with unknown fields":
        records = edit(records, extended)
    shop = Shop(records)
    async with shop.client as client, shop.worker:
        [approval] = await pending(client)
        assert approval.request.detail["args"] == {"amount": 40}
        await client.approvals.resolve(approval.id, Allow())
        result = await (await client.attach("order-7")).result(timeout=30)
        await tables_empty(client)
        assert await read_dead_letters(connection_of(client).transport) == []
    assert result.output == "All done."
    assert sorted(shop.ran) == [
        ("refund", 40, "acme", "8866d7d65aa03bd499c3e40c"),
        ("stock", "kettle", "acme", "a16b5a6de29d49ecfe3d972f"),
    ]
    [request] = shop.model.requests
    assert "Refund order 7." in [message.content for message in request.messages]
    assert results_in(request) == ["order 7", "order 8", "refunded", "3 left", "It is covered."]


async def test_a_run_that_had_ended_is_not_run_again(records):
    shop = Shop(records)
    async with shop.client as client, shop.worker:
        handle = await client.agent("desk").start("Hello?", correlation_id="order-6")
        assert await output_of(handle) == "Hello."
    assert shop.model.requests == []


def test_the_journals_fit_their_schemas(records, schema):
    values = values_in(record for record in records if record["topic"] == JOURNAL)
    assert {value["kind"] for value, _ in values} == {"entry", "closed", "progress", "seal"}
    assert any(len(chunks) > 1 for _, chunks in values)
    for value, _ in values:
        schema("seal" if value["kind"] == "seal" else "journal").validate(value)


@pytest.mark.parametrize("kind", ["entry", "closed", "progress", "seal"])
async def test_a_newer_journal_stops_the_worker_and_is_left_whole(kind, records):
    edit(records, lambda value: value | {"v": 3} if value.get("kind") == kind else value)
    shop = Shop(records := [record for record in records if record["topic"] == JOURNAL])
    async with shop.client as client:
        with pytest.raises(TopicConfigError, match="format version 3 needs a newer Calfkit"):
            await shop.worker.start()
        added = connection_of(client).transport.broker.logs[JOURNAL, 0].records[len(records) :]
    assert {record.key.partition(b".")[0] for record in added} == {b"claim"}


@pytest.mark.parametrize("kind", ["call", "reply"])
async def test_a_newer_message_ends_its_run_with_a_fault_and_is_kept(kind, records):
    [call] = [record for record in records if record["topic"] == "tool.stock.input"]
    newer = json.loads(call["value"]) | {"v": 3}
    if kind == "call":
        call["value"] = json.dumps(newer)
    else:
        address = newer["reply_to"]
        reply = {"v": 3, "kind": "reply", "correlation_id": "order-7", **address}
        offset = sum(record["topic"] == address["topic"] for record in records)
        records.append(call | {"topic": address["topic"], "offset": offset})
        records[-1]["value"] = json.dumps(reply)
    shop = Shop(records)
    async with shop.client as client, shop.worker:
        [approval] = await pending(client)
        await client.approvals.resolve(approval.id, Allow())
        report = await fault_of(await client.attach("order-7"))
        [letter] = await read_dead_letters(connection_of(client).transport)
    assert report.error_type == FaultTypes.DELIVERY_UNDECODABLE
    assert "format version 3 needs a newer Calfkit" in report.message
    assert json.loads(letter.record.value)["v"] == 3


async def test_the_waits_of_version_2_are_finished(golden):
    """`failed` has paid and then failed, `retrying` and `asleep` wait, and `ada` has had a turn."""
    ran = []

    @agent_tool(repeat_safe=False)
    async def refund() -> str:
        ran.append("refund")
        return "refunded again"

    @agent_tool
    async def ship(ctx) -> str:
        ran.append(ctx.correlation_id)
        return "shipped"

    def respond(request):
        return " ".join(m.content for m in request.messages if m.role in ("user", "tool"))

    desk = Agent("desk", model_client=ScriptedModel(respond), tools=[refund, ship])
    async with client_of(golden("mid-run.v2.jsonl"), seconds_later=7200) as client:
        gateway = client.agent("desk")
        async with Worker(client, [desk, refund, ship]):
            assert await output_of(await client.attach("retrying")) == "Retry."
            assert await output_of(await client.attach("asleep")) == "Sleep. slept"
            assert await output_of(await client.runs.resume("failed")) == "Fail. refunded shipped"
            assert await output_of(await gateway.conversation("ada").start("Two.")) == "One. Two."
    assert ran == ["failed"]

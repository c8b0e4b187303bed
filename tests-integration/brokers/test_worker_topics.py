"""What a worker does about topics that are missing or wrong, and records that it cannot read."""

import asyncio
import json
from itertools import count

import pytest
from aiokafka.conn import AIOKafkaConnection

from calfkit import Client, FaultTypes, NodeFaultError
from calfkit.exceptions import TopicConfigError
from calfkit_client.client import connection_of
from harness import eventually, unique
from harness.brokers.transports import new_topic
from harness.nodes.shop import PATIENCE, Shop, named


@pytest.fixture
async def shop(broker, processes):
    async with Shop(broker.address, processes) as opened:
        yield opened


@pytest.mark.parametrize("policy", ["delete", "compact,delete"])
async def test_journal_that_is_not_compacted_is_refused(shop, transport, policy):
    journal = f"calf.journal.{shop.agent}"
    await new_topic(transport, 4, name=journal, configs={"cleanup.policy": policy})
    with pytest.raises(TopicConfigError, match=f"{journal}.*Set cleanup.policy=compact"):
        await shop.worker("agent")


async def test_partition_counts_that_differ_are_evened_out_or_refused(shop, transport, broker):
    journal = f"calf.journal.{shop.agent}"
    await new_topic(transport, 2, name=journal, configs={"cleanup.policy": "compact"})
    await new_topic(transport, 3, name=f"agent.{shop.agent}.private.input")
    if broker.name == "tansu":  # It cannot add partitions.
        with pytest.raises(TopicConfigError, match=f"'{journal}' has 2 partitions.*Raise it to 3"):
            await shop.worker("agent")
    else:
        await shop.worker("agent")
        assert (await transport.describe([journal]))[journal].partitions == 3


async def test_calls_made_before_a_workers_first_start_are_served(broker, processes, transport):
    options = {"provisioning": {"enabled": True}, "inbox_topic": unique("missing_inbox")}
    async with Shop(broker.address, processes, **options) as shop:
        await shop.order(["early"], ["quote"])
        await shop.worker("agent")
        await eventually(lambda: transport.describe([f"tool.quote_{shop.suffix}.input"]))
        await shop.worker("quote")
        assert not await shop.finish()


@pytest.mark.xdist_group("kafka")
@pytest.mark.parametrize("period", [3, 4])
async def test_worker_starts_while_a_broker_has_not_heard_of_its_topics(
    kafka_broker, processes, monkeypatch, period
):
    send, listings = AIOKafkaConnection.send, count(1)

    async def answer_late(connection, request, **options):
        response = await send(connection, request, **options)
        if type(request).__name__ in ("MetadataRequest", "TopicsRequest") and response.topics:
            response.topics = response.topics if next(listings) % period else []
        return response

    monkeypatch.setattr(AIOKafkaConnection, "send", answer_late)
    async with Shop(kafka_broker.address, processes, inbox_topic=unique("inbox")) as shop:
        await shop.worker("agent", "quote")
        await shop.order(named("run", 8), ["quote"])
        assert not await shop.finish(timeout=60)


async def test_unreadable_records_are_dead_letters_and_their_caller_gets_a_fault(
    shop, broker, transport, caplog
):
    inbox, topic = unique("missing_inbox"), f"agent.{shop.agent}.private.input"
    await shop.worker("agent")
    call = {"kind": "call", "correlation_id": "r", "frame_id": "f", "reply_to": {"topic": inbox}}
    unreadable = [b"\xff not JSON", json.dumps(call | {"deps": 5}).encode()]
    async with Client.connect(broker.address, inbox_topic=inbox) as client:
        handle = await client.attach("r")
        for value in unreadable:
            await transport.send(topic, b"r", value, partition=1)
        with pytest.raises(NodeFaultError, match="deps") as raised:
            await handle.result(timeout=PATIENCE)
    assert raised.value.report.error_type == FaultTypes.DELIVERY_UNDECODABLE

    letters = await shop.dead_letters()
    assert [letter.record.value for letter in letters] == unreadable
    for offset, (letter, reason) in enumerate(zip(letters, ["JSON", "deps"], strict=True)):
        origin = letter.cause.origin
        assert (origin.topic, origin.partition, origin.offset) == (topic, 1, offset)
        assert reason in letter.cause.report.message
    await shop.order(["next"])
    await shop.finish()


async def test_run_whose_client_has_left_ends_quietly(shop, broker, transport, caplog):
    await shop.worker("agent", "quote", max_workers=1)
    shop.hold("quote", ["left"])
    async with Client.connect(broker.address) as client:
        await client.agent(shop.agent).send(json.dumps({"run": "left", "turns": [["quote"]]}))
        await shop.until_called("quote", ["left"])
        inbox = connection_of(client).inbox.topic
    shop.release()
    await eventually(lambda: len(shop.calls("agent", event="ended")) == 2)
    await shop.order(["next"], ["quote"])
    await shop.finish()
    assert await asyncio.gather(shop.dead_letters(), transport.describe([inbox])) == [[], {}]
    assert caplog.text == ""

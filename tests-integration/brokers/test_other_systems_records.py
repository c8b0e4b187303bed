"""Records that Calfkit would not write: compressed, transactional and damaged ones."""

import pytest

from calfkit import Client, Worker
from calfkit_client.broker.kafka.direct.broker_socket import BrokerSocket
from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.transport import KTableReaderTuning, TopicPartition
from calfkit_core.exceptions import TopicConfigError
from harness import eventually, unique
from harness.authoring import agent
from harness.brokers.other_systems import produce, produce_undecodable, transaction
from harness.brokers.transports import new_topic, values

pytestmark = pytest.mark.xdist_group("kafka")


@pytest.fixture
async def transport(opened, kafka_broker):
    return await opened.connect(kafka_broker.address)


@pytest.fixture
async def log(transport):
    return TopicPartition(await new_topic(transport), 0)


def naming_the_extra():
    return pytest.raises(TopicConfigError, match=r"Install 'calfkit-client\[codecs\]'")


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_every_codec_is_read(opened, transport, kafka_broker, codec):
    # The topic's own setting makes the broker compress, with the libraries that Java clients use.
    log = TopicPartition(await new_topic(transport, configs={"compression.type": codec}), 0)
    text = b"prose " * 20_000
    await produce(kafka_broker, log.topic, text)
    _, news = opened.follow(transport, log)
    await eventually(lambda: news == [text])


async def test_batch_whose_codec_is_not_installed_is_never_passed_over(
    opened, transport, kafka_broker, log, monkeypatch, caplog
):
    await produce(kafka_broker, log.topic, b"before")
    await produce(kafka_broker, log.topic, text := b"prose " * 50, compression_type="zstd")
    await produce(kafka_broker, log.topic, b"after")
    with monkeypatch.context() as patch:
        patch.setattr("aiokafka.codec.cramjam", None)
        _, news = opened.follow(transport, log)
        await eventually(lambda: "Install 'calfkit-client[codecs]'" in caplog.text)
        assert news == [b"before", ("halted", 1, 1)]
    await eventually(lambda: news[2:] == [text, b"after"])


async def test_table_whose_codec_is_not_installed_says_what_to_install(transport, monkeypatch):
    topic = await new_topic(transport, configs={"compression.type": "lz4"})
    await transport.send(topic, b"key", b"value")
    monkeypatch.setattr("aiokafka.codec.cramjam", None)
    with naming_the_extra():
        await transport.watch(topic, lambda *_: None, KTableReaderTuning(), 30)


async def test_whoever_waits_on_an_inbox_whose_codec_is_not_installed_is_told_what_to_install(
    transport, kafka_broker, monkeypatch
):
    inbox = await new_topic(transport, configs={"compression.type": "zstd"})
    desk, model = agent("One.", "Two.", name=unique("desk"))
    monkeypatch.setattr("aiokafka.codec.cramjam", None)
    client = Client.connect(kafka_broker.address, inbox_topic=inbox)
    async with client, Worker(client, [desk]), client.events() as events:
        gateway = client.agent(desk.name)
        handle = await gateway.start("Go.")
        attached = await client.attach(handle.correlation_id)
        for wait in handle.result, attached.result, events.__anext__, client.events().__anext__:
            with naming_the_extra():
                await wait()
        with naming_the_extra():
            await (await client.attach(handle.correlation_id)).result()
        with naming_the_extra():
            await gateway.start("This is not sent.")
        await gateway.send("Nobody waits for this.")
        await eventually(lambda: len(model.requests) == 2)
    assert {r.messages[-1].content for r in model.requests} == {"Go.", "Nobody waits for this."}


async def test_only_committed_records_are_read_and_markers_are_passed(
    opened, transport, kafka_broker, log
):
    _, news = opened.follow(transport, log)
    async with transaction(kafka_broker, log.topic, b"aborted", commit=False):
        assert await transport.offsets(log) == range(0)
    async with transaction(kafka_broker, log.topic, b"committed", commit=True):
        pass

    # The broker writes each marker a moment after it has answered.
    await eventually(lambda: news and news[-1] in [("empty", 2, 4), ("empty", 3, 4)])
    assert [item for item in news if isinstance(item, bytes)] == [b"committed"]
    records = []
    await read_range(transport, log, await transport.offsets(log), records.append)
    assert values(records) == [b"committed"]


async def test_batch_that_cannot_be_decoded_costs_no_other_record(
    opened, transport, kafka_broker, log, caplog
):
    other = TopicPartition(await new_topic(transport), 0)
    await produce(kafka_broker, other.topic, b"other")
    await produce(kafka_broker, log.topic, b"before")
    await produce_undecodable(kafka_broker, log.topic, 3)
    await produce(kafka_broker, log.topic, b"after")

    reader, news = opened.follow(transport, log)
    reader.follow(other, 0)
    await eventually(lambda: len(news) >= 4)
    news.remove(b"other")
    assert news == [b"before", ("unreadable", 1, 4), b"after"]
    assert f"offsets 1 to 3 in partition 0 of '{log.topic}'" in caplog.text
    with pytest.raises(TopicConfigError, match="cannot be decoded at offset 1"):
        await read_range(transport, log, range(5), print)


async def test_batch_that_is_harmed_on_its_way_is_fetched_again(
    opened, transport, kafka_broker, log, monkeypatch
):
    await produce(kafka_broker, log.topic, b"whole")
    send, harmed = BrokerSocket.send, []

    async def harm_once(connection, request):
        response = await send(connection, request)
        if type(request).__name__ == "FetchRequest" and not harmed:
            [(topic, [(*fields, data)])] = response.topics
            if topic == log.topic and data:
                harmed.append(data.replace(b"whole", b"holed"))
                response.topics = [(topic, [(*fields, *harmed)])]
        return response

    monkeypatch.setattr(BrokerSocket, "send", harm_once)
    _, news = opened.follow(transport, log)
    await eventually(lambda: news)
    assert harmed
    assert news == [b"whole"]


@pytest.mark.parametrize("is_open", [False, True])
async def test_table_is_read_past_a_batch_that_cannot_be_decoded(
    opened, transport, kafka_broker, log, is_open
):
    rows = {}

    async def open_table():
        watch = await transport.watch(log.topic, rows.__setitem__, KTableReaderTuning(), 30)
        opened.push_async_callback(watch.close)
        return watch

    await transport.send(log.topic, b"before", b"1")
    watch = await open_table() if is_open else None
    await produce_undecodable(kafka_broker, log.topic, 1)
    await transport.send(log.topic, b"after", b"2")
    await (watch or await open_table()).sync()
    assert rows == {"before": b"1", "after": b"2"}


async def test_agent_runs_once_for_each_committed_record_and_is_left_with_no_lag(
    transport, kafka_broker, log
):
    trigger = {"subscribe_topics": log.topic, "prompt_from": lambda record: record.value.decode()}
    desk, model = agent("Filed.", "Filed.", name=unique("desk"), **trigger)
    async with Client.connect(kafka_broker.address) as client, Worker(client, [desk]):
        await produce(kafka_broker, log.topic, b"snappy " * 50, compression_type="snappy")
        async with transaction(kafka_broker, log.topic, b"aborted", commit=False):
            pass
        async with transaction(kafka_broker, log.topic, b"committed", commit=True):
            pass

        async def has_no_lag():
            return (await transport.group(f"{desk.name}.forward", [log])).offsets == {log: 5}

        await eventually(has_no_lag)
        await eventually(lambda: len(model.requests) >= 2)
    prompts = sorted(request.messages[-1].content.split()[0] for request in model.requests)
    assert prompts == ["committed", "snappy"]

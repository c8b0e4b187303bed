"""What the Kafka transport does with writes that fail, and with a producer's options."""

import asyncio

import pytest
from aiokafka import errors
from aiokafka.conn import AIOKafkaConnection
from aiokafka.record.memory_records import MemoryRecords

from calfkit_client.broker.kafka.direct.broker_socket import BrokerSocket
from calfkit_client.broker.kafka.direct.packed import FetchRequest
from calfkit_client.broker.kafka.line import Link
from calfkit_client.broker.kafka.options import connection_settings
from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.transport import TopicPartition, TopicSpec, partition_of
from harness import eventually
from harness.brokers.transports import new_topic, values

pytestmark = pytest.mark.xdist_group("kafka")

CODECS = None, "gzip", "snappy", "lz4", "zstd"


@pytest.fixture
def produced(monkeypatch):
    """The batches of each produce request. Each of its `mishaps` befalls one request."""

    class Produced(list):
        mishaps = []  # noqa: RUF012

    requests, send = Produced(), BrokerSocket.send

    async def watched(connection, request):
        if type(request).__name__ != "ProduceRequest":
            return await send(connection, request)
        batches = [data for _, partitions in request._topics for _, data in partitions]
        requests.append([MemoryRecords(bytes(data)).next_batch() for data in batches])
        mishap = requests.mishaps.pop(0) if requests.mishaps else None
        if mishap != "request lost":
            response = await send(connection, request)
        if mishap:
            raise errors.KafkaConnectionError(mishap)
        return response

    monkeypatch.setattr(BrokerSocket, "send", watched)
    return requests


async def stored(transport, partition):
    records = []
    await read_range(transport, partition, await transport.offsets(partition), records.append)
    return values(records)


async def test_later_records_wait_for_one_that_is_tried_again(opened, kafka_broker, produced):
    transport = await opened.connect(kafka_broker.address)
    log = TopicPartition(await new_topic(transport), 0)
    produced.mishaps += ["request lost"] * 2
    first = asyncio.create_task(transport.send(log.topic, b"key", b"first"))
    await eventually(lambda: produced)
    assert await transport.send(log.topic, b"key", b"second") == 1
    assert await first == 0
    assert await stored(transport, log) == [b"first", b"second"]


@pytest.mark.parametrize(("is_idempotent", "copies"), [(True, 1), (False, 2)])
async def test_write_whose_answer_is_lost_lands_once_only_if_idempotent(
    opened, kafka_broker, produced, is_idempotent, copies
):
    transport = await opened.connect(kafka_broker.address, enable_idempotence=is_idempotent)
    log = TopicPartition(await new_topic(transport), 0)
    await transport.append(log, [(b"key", b"a"), (b"key", b"b")])
    produced.mishaps.append("answer lost")
    assert await transport.send(log.topic, b"key", b"again") == 1 + copies
    await transport.send(log.topic, b"key", b"z")
    assert await stored(transport, log) == [b"a", b"b", *[b"again"] * copies, b"z"]


async def test_records_of_one_moment_share_a_request(opened, kafka_broker, produced):
    transport = await opened.connect(kafka_broker.address)
    topic = await new_topic(transport, 2)
    await transport.send(topic, b"key", b"Its layout is now known.")
    await asyncio.gather(*(transport.send(topic, b"key", b"", partition=n % 2) for n in range(6)))
    assert [len(list(batch)) for batch in produced[1]] == [3, 3]


async def test_lingering_batch_takes_later_records(opened, kafka_broker, produced):
    transport = await opened.connect(kafka_broker.address, linger_ms=1000)
    log = TopicPartition(await new_topic(transport), 0)
    first = asyncio.create_task(transport.append(log, [(b"key", b"first")]))
    await transport.offsets(log)
    assert await transport.append(log, [(b"key", b"second")]) == [1]
    assert (await first, len(produced)) == ([0], 1)


@pytest.mark.parametrize(("number", "codec"), [*enumerate(CODECS)])
async def test_batch_is_compressed_as_asked(opened, kafka_broker, produced, number, codec):
    transport = await opened.connect(kafka_broker.address, compression_type=codec)
    log = TopicPartition(await new_topic(transport), 0)
    await transport.send(log.topic, b"key", b"words " * 100)
    assert produced[0][0].compression_type == number
    assert await stored(transport, log) == [b"words " * 100]


async def test_key_finds_its_place_in_a_topic_that_is_back_with_fewer_partitions(
    opened, kafka_broker
):
    transport, other = [await opened.connect(kafka_broker.address) for _ in range(2)]
    topic = await new_topic(other, 4)
    key = next(key for n in range(99) if partition_of(key := b"%d" % n, 4))
    await transport.send(topic, key, b"before")
    await other.delete(topic)

    async def is_made_anew():
        return (await other.create([TopicSpec(topic, 1, None, {})], 30_000)).created

    await eventually(is_made_anew)
    await transport.send(topic, key, b"after")
    assert await stored(other, TopicPartition(topic, 0)) == [b"after"]


async def test_connection_that_was_closed_as_idle_is_made_again_without_a_failure(
    opened, kafka_broker, produced, monkeypatch
):
    transport = await opened.connect(kafka_broker.address, connections_max_idle_ms=200)
    topic, send, used = await new_topic(transport), BrokerSocket.send, {}

    def noting(connection, request):
        used[type(request).__name__] = connection
        return send(connection, request)

    monkeypatch.setattr(BrokerSocket, "send", noting)
    await transport.send(topic, b"key", b"before")
    await eventually(lambda: not used["ProduceRequest"].is_open())
    await transport.send(topic, b"key", b"after")
    assert len(produced) == 2


@pytest.mark.parametrize("request_number", [1, 2])
async def test_reader_that_is_closed_as_it_connects_leaves_no_connection_open(
    opened, kafka_broker, monkeypatch, request_number
):
    transport = await opened.connect(kafka_broker.address)
    log = TopicPartition(await new_topic(transport), 0)
    await transport.offsets(log)
    connect, send, made, asked = AIOKafkaConnection.connect, AIOKafkaConnection.send, [], []

    def noting(connection):
        made.append(connection)
        return connect(connection)

    def never_answered(connection, request, **options):
        asked.extend([request] * (connection in made))
        is_held = connection in made and len(asked) == request_number
        return asyncio.Event().wait() if is_held else send(connection, request, **options)

    monkeypatch.setattr(AIOKafkaConnection, "connect", noting)
    monkeypatch.setattr(AIOKafkaConnection, "send", never_answered)
    reader, _ = opened.read(transport, log)
    await eventually(lambda: len(asked) == request_number)
    await reader.close()
    await eventually(lambda: not any(connection.connected() for connection in made), 5)


async def test_answer_to_a_request_that_was_given_up_is_not_taken_for_the_next(
    opened, kafka_broker
):
    transport = await opened.connect(kafka_broker.address)
    log = TopicPartition(await new_topic(transport), 0)
    await transport.send(log.topic, b"key", b"x" * 900_000)
    options = transport.options
    socket = BrokerSocket(Link(options), kafka_broker.address, connection_settings(options.admin()))
    await socket.open()

    def fetch(offset):
        return socket.send(FetchRequest(1, 1, 2**20, 0, [(log.topic, [(0, offset, 2**20)])]))

    fetch(0).cancel()
    small, large = await asyncio.gather(fetch(1), fetch(0))
    assert not small.topics[0][1][0][-1]
    assert b"x" * 900_000 in large.topics[0][1][0][-1]
    unanswered = fetch(0)
    await socket.close()
    with pytest.raises(errors.KafkaConnectionError, match="is closed"):
        await unanswered

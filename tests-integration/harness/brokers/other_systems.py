"""What operators and other people's programs do to a broker, with plain Kafka clients."""

import struct
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiokafka
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, RecordsToDelete
from aiokafka.client import AIOKafkaClient
from aiokafka.errors import PolicyViolationError
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c

from calfkit_client.broker.kafka.protocol import SettingsRequest
from harness.names import unique

_CRC, _AFTER_CRC = 17, 21


@asynccontextmanager
async def admin_of(broker):
    admin = AIOKafkaAdminClient(bootstrap_servers=broker.address)
    try:
        await admin.start()
        yield admin
    finally:
        await admin.close()


async def remove_records(broker, partition, before):
    """Do at once what retention and compaction do in time."""
    async with admin_of(broker) as admin:
        await admin.delete_records({aiokafka.TopicPartition(*partition): RecordsToDelete(before)})


async def add_partitions(broker, topics, total):
    async with admin_of(broker) as admin:
        await admin.create_partitions({topic: NewPartitions(total) for topic in topics})


async def configure(broker, topic, settings):
    """Change these settings of a topic, and keep the others."""
    async with _client_of(broker) as client:
        response = await client.send(client.get_random_node(), SettingsRequest(topic, settings))
    assert response.results[0][0] == 0, response


async def produce(broker, topic, *values, **options):
    async with aiokafka.AIOKafkaProducer(bootstrap_servers=broker.address, **options) as producer:
        for value in values:
            await producer.send_and_wait(topic, value, partition=0)


@asynccontextmanager
async def transaction(broker, topic, *values, commit):
    """Write these to partition 0, and end the transaction when the block ends."""
    options = {"bootstrap_servers": broker.address, "transactional_id": unique("transaction")}
    async with aiokafka.AIOKafkaProducer(**options) as producer:
        await producer.begin_transaction()
        for value in values:
            await producer.send_and_wait(topic, value, partition=0)
        yield
        await (producer.commit_transaction() if commit else producer.abort_transaction())


async def produce_undecodable(broker, topic, count):
    """Write a batch whose headers' names are not UTF-8. Kafka takes it, and aiokafka raises."""
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 2**20)
    for offset in range(count):
        builder.append(offset, None, b"key", b"value", [("name", b"")])
    batch = bytearray(builder.build()).replace(b"name", b"\xff" * 4)
    struct.pack_into(">I", batch, _CRC, calc_crc32c(bytes(batch[_AFTER_CRC:])))
    async with _client_of(broker) as client:
        request = ProduceRequest(None, -1, 10_000, [(topic, [(0, bytes(batch))])])
        [(_, [(_, error_code, *_)])] = (await client.send(client.get_random_node(), request)).topics
    assert error_code == 0


@asynccontextmanager
async def _client_of(broker):
    client = AIOKafkaClient(bootstrap_servers=broker.address)
    try:
        await client.bootstrap()
        yield client
    finally:
        await client.close()


def refuse_settings(monkeypatch, settings, error=PolicyViolationError, wording="Cannot set {}"):
    """From now on, answer as a cluster does that takes none of these settings for a new topic."""
    create = AIOKafkaAdminClient.create_topics

    async def create_if_allowed(admin, topics, *options):
        answers = []
        for topic in topics:
            if refused := sorted(settings & topic.topic_configs.keys()):
                answers.append((topic.name, error.errno, wording.format(refused[0])))
            else:
                answers += (await create(admin, [topic], *options)).topic_errors
        return SimpleNamespace(topic_errors=answers)

    monkeypatch.setattr(AIOKafkaAdminClient, "create_topics", create_if_allowed)

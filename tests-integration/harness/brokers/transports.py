"""Kafka transports for a test, and what it opened on them, all closed when it ends."""

from contextlib import AsyncExitStack

from calfkit_client.broker.kafka.options import KafkaOptions
from calfkit_client.broker.kafka.transport import KafkaTransport
from calfkit_client.broker.transport import TopicSpec
from harness.names import unique

MAX_MESSAGE_BYTES = 5 * 2**20


class Transports(AsyncExitStack):
    async def connect(self, address, **options):
        servers = tuple(address.split(","))
        transport = KafkaTransport(KafkaOptions.parse(servers, MAX_MESSAGE_BYTES, options))
        self.push_async_callback(transport.close)
        await transport.start()
        return transport

    def read(self, transport, *partitions, offset=0):
        """Return a reader, and the list to which it adds each record."""
        seen = []
        reader = transport.reader(lambda _, records: seen.extend(records))
        self.push_async_callback(reader.close)
        for partition in partitions:
            reader.follow(partition, offset)
        return reader, seen

    def follow(self, transport, partition, offset=0, topic_id=None):
        """Return a reader, and a list of each value that it reads and each jump that it makes."""
        news = []
        reader = transport.reader(
            lambda _, records: news.extend(values(records)),
            on_jump=lambda _, jump: news.append(jump[:3]),
        )
        self.push_async_callback(reader.close)
        reader.follow(partition, offset, topic_id)
        return reader, news

    async def join(self, transport, group, topics):
        member = Member()
        self.push_async_callback((await transport.join(group, topics, member)).leave)
        return member


class Member:
    """A group listener that remembers what it owns."""

    def __init__(self):
        self.partitions = []
        self.rebalances = 0

    async def before_rebalance(self):
        self.partitions = []

    async def assigned(self, membership, partitions):
        self.membership, self.partitions = membership, partitions
        self.rebalances += 1


async def new_topic(transport, partitions=1, *, name=None, configs=None):
    name = name or unique("topic")
    report = await transport.create([TopicSpec(name, partitions, None, configs or {})], 30_000)
    assert report.created == [name]
    return name


def values(records):
    return [record.value for record in records]

"""The two topics of `benchmarks.programs.labeller`, as plain Kafka clients write and watch them."""

import asyncio
import json
import random
import time
from contextlib import asynccontextmanager

import aiokafka
from aiokafka.admin import NewTopic

from harness.brokers.other_systems import admin_of
from harness.names import unique

_PARTITIONS = 8


class OrderBook:
    def __init__(self, address):
        self.address = address
        self.name = unique("labeller")
        self.orders, self.labels = f"{self.name}.orders", f"{self.name}.labels"
        self.written = {}
        """The numbers that were written under each key, in their order."""
        self.first_seen = {}
        """When each number first came out."""

    async def make_topics(self):
        async with admin_of(self) as admin:
            topics = self.orders, self.labels
            await admin.create_topics([NewTopic(topic, _PARTITIONS, 1) for topic in topics])

    def settings(self, **options):
        return json.dumps({"address": self.address, "name": self.name, **options})

    async def write(self, count, keys):
        dice = random.Random(0)
        async with aiokafka.AIOKafkaProducer(
            bootstrap_servers=self.address, enable_idempotence=True
        ) as producer:
            for n in range(count):
                self.written.setdefault(key := f"customer-{dice.randrange(keys)}", []).append(n)
                await producer.send(self.orders, b'{"n": %d}' % n, key.encode())

    @asynccontextmanager
    async def watching(self):
        async def watch():
            async for record in consumer:
                self.first_seen.setdefault(json.loads(record.value)["n"], time.monotonic())

        async with aiokafka.AIOKafkaConsumer(
            self.labels, bootstrap_servers=self.address, auto_offset_reset="earliest"
        ) as consumer:
            task = asyncio.create_task(watch())
            try:
                yield
            finally:
                task.cancel()

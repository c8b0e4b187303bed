"""Copies one real run under new ids, which is far quicker than starting each."""

import json
from contextlib import closing

from calfkit import FanoutConfig
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.scratch import open_scratch
from calfkit_worker.store.fenced_log import FencedLog

ONE_PARTITION = {"num_partitions": 1}
AT_ONCE = 500


def id_of_copy(original, number):
    return f"{number:08x}"[::-1] + original[8:]


class Copier:
    """Every copy has its own stand-in for each of `ids`, which are eight characters or more."""

    def __init__(self, mesh, ids, count):
        self._transport = connection_of(mesh.client).transport
        self._name = mesh.name
        self._ids = set(ids)
        self._numbers = range(1, count)
        self._journals = {}

    async def read_journal(self, node, *kinds):
        """Take over a stopped node's journal, and note its records of these kinds."""
        partition = TopicPartition(NodeTopics.of(node, self._name).journal, 0)
        log = FencedLog(self._transport, partition, FanoutConfig(), BrokerRetry())
        with closing(open_scratch()) as scratch:
            values = [value for _, value in await log.claim("bench", scratch)]
        self._journals[log] = [value for value in values if json.loads(value)["kind"] in kinds]
        self._ids |= {json.loads(value)["frame_id"] for value in self._journals[log]}

    async def fill_journals(self):
        for log, values in self._journals.items():
            for copies in self._batches(values):
                for copy in copies:
                    log.add(copy)
                await log.append()

    async def fill_table(self, topic, row):
        for copies in self._batches([row.key, row.value]):
            rows = list(zip(copies[::2], copies[1::2], strict=True))
            await self._transport.append(TopicPartition(topic, 0), rows)

    def _batches(self, values):
        for original in self._ids:
            values = [
                value.replace(original.encode(), b"\0" + original[8:].encode()) for value in values
            ]
        for start in range(0, len(self._numbers), AT_ONCE):
            marks = (id_of_copy("", n).encode() for n in self._numbers[start : start + AT_ONCE])
            yield [value.replace(b"\0", mark) for mark in marks for value in values]

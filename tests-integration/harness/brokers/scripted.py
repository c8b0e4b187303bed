"""A Kafka of one broker and one topic, which can hold its answers, go deaf or talk slowly."""

import asyncio
import struct
from contextlib import asynccontextmanager, suppress
from io import BytesIO

from aiokafka.protocol import admin, fetch, metadata, produce
from aiokafka.record.memory_records import MemoryRecords

from calfkit_client.broker.kafka.options import KafkaOptions
from calfkit_client.broker.kafka.transport import KafkaTransport

TOPIC = "topic"
PRODUCE, FETCH, METADATA, VERSIONS = 0, 1, 3, 18
DRIP_BYTES = 10_000


class ScriptedBroker:
    def __init__(self):
        self.log = []
        self.tasks = set()
        self.hold = None
        """An event for which the next write's answer waits."""
        self.deaf_until = None
        """An event. After the next write, its connection is not read until then."""
        self.throttle_ms = 0
        self.batches_to_fetch = b""
        self.drip = 0
        """The pause between the pieces of a long answer."""

    async def serve(self, reader, writer):
        self.tasks.add(asyncio.current_task())
        with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            while True:
                await self._answer(reader, writer)
        writer.close()

    async def _answer(self, reader, writer):
        request = BytesIO(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
        api, version, serial, id_size = struct.unpack(">hhih", request.read(10))
        request.read(id_size)
        deaf_until = None
        if api == PRODUCE:
            deaf_until, self.deaf_until = self.deaf_until, None
            body = await self._write(request)
        else:
            body = self._tell(api, version, writer.get_extra_info("sockname")[1])
        answer = struct.pack(">ii", len(body) + 4, serial) + body
        for start in range(0, len(answer), DRIP_BYTES):
            await asyncio.sleep(self.drip if start else 0)
            writer.write(answer[start : start + DRIP_BYTES])
        if deaf_until:
            writer.transport.pause_reading()
            await deaf_until.wait()
            writer.transport.resume_reading()

    async def _write(self, request):
        [(_, [(partition, batch)])] = produce.ProduceRequest_v7.decode(request).topics
        written = [(TOPIC, [(partition, 0, len(self.log), -1, 0)])]
        self.log += [record.value for record in MemoryRecords(batch).next_batch()]
        hold, throttle_ms, self.hold, self.throttle_ms = self.hold, self.throttle_ms, None, 0
        if hold:
            await hold.wait()
        return produce.ProduceResponse_v7(written, throttle_ms).encode()

    def _tell(self, api, version, port):
        if api == VERSIONS:
            spoken = [(PRODUCE, 3, 7), (FETCH, 4, 11), (METADATA, 0, 4), (VERSIONS, 0, 2)]
            return admin.ApiVersionResponse_v0(0, spoken).encode() + bytes(4 if version else 0)
        if api == METADATA:
            brokers, partitions = [(1, "127.0.0.1", port, None)], [(0, 0, 1, [1], [1])]
            topics = [(0, TOPIC, False, partitions)]
            return metadata.MetadataResponse_v4(0, brokers, "cluster", 1, topics).encode()
        found = [(TOPIC, [(0, 0, 1, 1, 0, None, -1, self.batches_to_fetch)])]
        return fetch.FetchResponse_v11(0, 0, 0, found).encode()


@asynccontextmanager
async def scripted_broker(max_message_bytes=None, **options):
    """Give the broker, and a transport that is connected to it."""
    broker = ScriptedBroker()
    server = await asyncio.start_server(broker.serve, "127.0.0.1", 0)
    address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    transport = KafkaTransport(KafkaOptions.parse((address,), max_message_bytes, options))
    try:
        await transport.start()
        yield broker, transport
    finally:
        await transport.close()
        server.close()
        for task in broker.tasks:
            task.cancel()
        await asyncio.gather(*broker.tasks)

"""Holding a run still, and looking at what it has said and left behind."""

import asyncio

import pytest
from pydantic_ai.models.function import FunctionModel

from calfkit import Client, NodeFaultError, ProgressEvent, StatelessAgent, ToolResultEvent
from calfkit.testing import tool_call
from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from calfkit_worker.services.control import SWEEP_INTERVAL
from harness.waiting import eventually

PATIENCE = 30


class Hold:
    """`await hold()` waits for `release()`. It counts who came, and who was cancelled."""

    def __init__(self):
        self.entered = 0
        self.cancelled = 0
        self._released = asyncio.Event()

    async def __call__(self, value=None):
        self.entered += 1
        try:
            await self._released.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return value

    def then(self, turn):
        """A scripted turn that the model gives once it is released."""
        return lambda request: self(turn)

    def release(self):
        self._released.set()

    async def reached(self, count=1):
        await eventually(lambda: self.entered >= count)


def streaming(*pieces, **options):
    """The agent `desk`, whose model streams these chunks, waits at a `Hold` and raises an error."""

    async def stream(messages, info):
        for piece in pieces:
            if isinstance(piece, Exception):
                raise piece
            if isinstance(piece, Hold):
                await piece()
            else:
                yield piece

    return StatelessAgent("desk", model_client=FunctionModel(stream_function=stream), **options)


def consult(name, message="Over to you."):
    return tool_call("message_agent", name=name, message=message)


def hand_off(name):
    return tool_call("handoff_to_agent", name=name, message="Over to you.")


def results_in(request):
    """What a scripted model was told of its calls."""
    return [message.content for message in request.messages if message.role == "tool"]


async def fault_of(handle):
    with pytest.raises(NodeFaultError) as raised:
        await handle.result(timeout=PATIENCE)
    return raised.value.report


async def output_of(handle):
    return (await handle.result(timeout=PATIENCE)).output


async def all_of(stream):
    async with asyncio.timeout(PATIENCE):
        return [item async for item in stream]


async def next_of(stream):
    return await asyncio.wait_for(anext(stream), PATIENCE)


async def first_progress(handle, kind):
    async with asyncio.timeout(PATIENCE):
        async for event in handle.stream():
            if isinstance(event, ProgressEvent) and isinstance(event.event, kind):
                return event
    raise AssertionError(f"The run ended with no {kind.__name__}.")


async def progress_of(handle, kind=object):
    events = await all_of(handle.stream())
    return [e for e in events if isinstance(e, ProgressEvent) and isinstance(e.event, kind)]


async def outcomes_of(handle):
    return [e.outcome for e in await all_of(handle.stream()) if isinstance(e, ToolResultEvent)]


async def pending(client, count=1, *, run=None):
    """Wait until exactly `count` approvals are listed, of one run or of all."""

    async def listed():
        found = [p for p in await client.approvals.list() if run in (None, p.correlation_id)]
        return len(found) == count and [found]

    return (await eventually(listed))[0]


def neighbour(client, **options):
    """Another client of the same in-memory broker."""
    connection = connection_of(client)
    options = {"namespace": connection.namespace.name} | options
    return Client(connection.broker, provisioning=connection.settings.provisioning, **options)


async def produce(client, topic, value, key=b"", headers=()):
    """Write a record as some other system would."""
    await connection_of(client).transport.start()
    await connection_of(client).transport.send(topic, key, value, headers=headers)


async def records_in(client, topic):
    transport, records = connection_of(client).transport, []
    await transport.start()
    found = (await transport.describe([topic])).get(topic)
    for number in range(found.partitions if found else 0):
        partition = TopicPartition(topic, number)
        await read_range(transport, partition, await transport.offsets(partition), records.append)
    return records


async def table_keys(client):
    """The keys of both control tables that compaction would keep."""
    keys = set()
    for topic in ("calf.cancellations", "calf.approvals"):
        latest = {record.key: record.value for record in await records_in(client, topic)}
        keys |= {key.decode() for key, value in latest.items() if value is not None}
    return keys


async def tables_empty(client, *, but=frozenset()):
    async def empty():
        if any("/" in key for key in await table_keys(client)):  # A decision waits for a sweep.
            await connection_of(client).transport.clock.advance(SWEEP_INTERVAL, 0.1)
        return await table_keys(client) <= but

    await eventually(empty)

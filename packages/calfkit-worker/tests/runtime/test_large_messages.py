"""Messages that are larger than a record, on a broker whose topics take only 1 MB."""

import asyncio
import json
import random

import pytest
from aiokafka.errors import MessageSizeTooLargeError

from calfkit import Client, FaultTypes, ProvisioningConfig, Worker, agent_tool
from calfkit.models import FilePart
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.broker import pieces
from calfkit_client.broker.pieces import is_piece
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters, replay
from calfkit_core.formats.run_events import RunCompleted, ToolResultEvent
from calfkit_core.limits import MAX_ATTEMPTS
from calfkit_worker.store.offsets import OffsetTracker
from calfkit_worker.testing.transport import MemoryTransport
from harness import eventually
from harness.authoring import agent, node, topic_of, watcher
from harness.control import (
    Hold,
    all_of,
    fault_of,
    neighbour,
    next_of,
    output_of,
    records_in,
    results_in,
)

MIB = 2**20
LONG = random.Random(1).randbytes(MIB).hex()
ECHO = TopicPartition(topic_of("echo"), 0)


class StockTransport(MemoryTransport):
    before_piece = None

    async def send(self, topic, key, value, *, partition=None, headers=()):
        if len(value or b"") > MIB:
            raise MessageSizeTooLargeError()
        if self.before_piece and key.startswith(b"calf.piece"):
            await self.before_piece(topic, int(key.rpartition(b".")[2]))
        return await super().send(topic, key, value, partition=partition, headers=headers)


@pytest.fixture
def transport(broker):
    return StockTransport(broker)


@pytest.fixture
def connect(transport):
    provisioning = ProvisioningConfig(enabled=True, num_partitions=1)
    return lambda **options: Client(transport, provisioning=provisioning, **options)


@pytest.fixture
async def client(connect):
    async with connect() as client:
        yield client


def prompt_of(ctx):
    return ctx.state.message_history.to_messages()[-1].content


def echo(**options):
    return node("echo", prompt_of, **options)


async def dead_letter(client):
    [letter] = await eventually(lambda: read_dead_letters(connection_of(client).transport))
    return letter


@pytest.mark.parametrize("namespace", ["", "staging"])
async def test_prompt_arguments_result_and_published_copy_arrive_whole(connect, namespace):
    mirror = agent_tool(lambda text: text[::-1], name="mirror")
    script = lambda r: tool_call("mirror", text=r.messages[0].content), lambda r: results_in(r)[0]
    desk, _ = agent(*script, tools=[mirror], subscribe_topics="asks", publish_topic="answers")
    sink, seen = watcher("answers")
    async with connect(namespace=namespace) as client, Worker(client, [desk, mirror, sink]):
        async with client.events(terminal_only=True) as endings:
            handle = await client.agent(topic="asks").start(LONG)
            result, ending = await handle.result(timeout=60), await next_of(endings)
        [copy] = await eventually(lambda: seen)
        attached = await output_of(await client.attach(handle.correlation_id))
        steps = await all_of(handle.stream())
    assert isinstance(ending, RunCompleted)
    assert {result.output, ending.output, copy.output, attached} == {LONG[::-1]}
    assert len(result.message_history) == 4
    [shown] = [step.parts for step in steps if isinstance(step, ToolResultEvent)]
    assert shown[0].text == "[Too large to show]"


async def test_message_that_fits_a_record_is_written_as_it_always_was():
    async with MemoryMesh(echo()) as client:
        assert (await client.agent("echo").execute(LONG, timeout=60)).output == LONG
        written = await records_in(client, ECHO.topic) + await records_in(
            client, client.inbox_topic
        )
    assert {json.loads(record.value)["v"] for record in written} == {1}


async def test_limit_is_on_the_users_bytes_and_a_larger_message_sends_nothing(
    client, broker, monkeypatch
):
    monkeypatch.setattr(pieces, "MAX_CONTENT_BYTES", 2 * MIB)
    async with Worker(client, [node("echo", lambda ctx: ctx.deps.get("times", 0) * LONG)]):
        gateway = client.agent("echo")
        for prompt, history in (
            ("x" * (64 * MIB + 1), []),
            (LONG, [{"role": "user", "content": LONG}]),
        ):
            with pytest.raises(MessageSizeTooLargeError, match="Send less"):
                await gateway.start(prompt, message_history=history)
        assert broker.log(ECHO).end == 0
        for prompt in FilePart("image/png", data=bytes(2 * MIB)), '"\\\n\0' * (MIB // 2):
            assert await output_of(await gateway.start(prompt)) == ""
        report = await fault_of(await gateway.start("Go.", deps={"times": 2}))
    assert report.error_type == FaultTypes.DELIVERY_FAILED and "64 MiB" in report.message


async def test_limit_that_the_user_sets_is_the_largest_message():
    async with MemoryMesh(echo(), max_message_bytes=5 * MIB) as client:
        with pytest.raises(MessageSizeTooLargeError, match="max_message_bytes"):
            await client.agent("echo").start(LONG * 3)


async def test_sender_that_stops_between_two_pieces_leaves_nothing_in_the_way(client, transport):
    midway = Hold()
    transport.before_piece = lambda topic, number: midway() if number == 2 else asyncio.sleep(0)
    async with Worker(client, [echo()]):
        sending = asyncio.create_task(client.agent("echo").start(LONG, correlation_id="a"))
        await midway.reached()
        assert await output_of(await client.agent("echo").start("Small.")) == "Small."
        sending.cancel()
        midway.release()
        assert await output_of(await client.agent("echo").start(LONG, correlation_id="a")) == LONG
        assert await read_dead_letters(transport) == []


@pytest.mark.parametrize("reads_records", [False, True])
async def test_call_whose_pieces_retention_removed_ends_in_a_fault(client, broker, reads_records):
    options = {"subscribe_topics": "asks", "prompt_from": str} if reads_records else {}
    desk, model = agent(name="echo", **options)
    async with Worker(client, [desk]):
        pass
    topic = "asks" if reads_records else ECHO.topic
    handle = await client.agent(topic=topic).start(LONG)
    broker.expire(TopicPartition(topic, 0), before=1)
    async with Worker(client, [desk]):
        report = await fault_of(handle)
    assert report.error_type == FaultTypes.DELIVERY_UNDECODABLE and "retention" in report.message
    assert model.requests == []


async def test_result_whose_pieces_are_damaged_ends_in_a_fault(connect, broker):
    async with connect(inbox_topic="results") as client, Worker(client, [echo()]):
        run = (await client.agent("echo").execute(LONG, timeout=60)).correlation_id
        records = broker.log(TopicPartition("results", 0)).records
        piece = next(filter(is_piece, records))
        object.__setattr__(piece, "value", piece.value[::-1])
        async with neighbour(client, inbox_topic="results") as other:
            report = await fault_of(await other.attach(run))
    assert report.error_type == FaultTypes.DELIVERY_UNDECODABLE


async def test_large_record_of_another_system_is_dead_lettered_and_replayed_whole(client, broker):
    read = []

    def prompt_from(record):
        read.append(record.text())
        return 1 / (len(read) - 1)

    desk, model = agent("Done.", subscribe_topics="asks", prompt_from=prompt_from)
    async with Worker(client, [desk]):
        broker.append(TopicPartition("asks", 0), b"k", LONG.encode())
        letter = await dead_letter(client)
        broker.expire(TopicPartition(topic_of("agent"), 0))
        await replay(connection_of(client).transport, letter)
        await eventually(lambda: model.requests)
    assert read == [LONG, LONG]


async def test_large_calls_wait_for_room_in_order_while_small_ones_go_on(client, monkeypatch):
    monkeypatch.setattr("calfkit_client.broker.room.MAX_ENCODED_BYTES", 5 * MIB)
    hold, begun = Hold(), []

    async def run(ctx):
        begun.append(ctx.correlation_id)
        return await hold("Large.") if len(prompt_of(ctx)) > MIB else "Small."

    async with Worker(client, [node("echo", run)], max_workers=32):
        gateway = client.agent("echo")
        large = [await gateway.start(LONG, correlation_id=name) for name in "abcd"]
        await hold.reached(2)
        assert await output_of(await gateway.start("Hi.", correlation_id="small")) == "Small."
        assert begun == ["a", "b", "small"]
        hold.release()
        assert [await output_of(handle) for handle in large] == ["Large."] * 4


async def test_small_call_does_not_overtake_a_large_one_with_its_key(client):
    sink, seen = watcher("asks")
    async with Worker(client, [sink]):
        pass
    transport = connection_of(client).transport
    for text in LONG, "Small.":
        reply = {"kind": "reply", "correlation_id": "a", "parts": [{"kind": "text", "text": text}]}
        await pieces.send_value(transport, "asks", b"a", json.dumps(reply).encode())
    async with Worker(client, [sink]):
        await eventually(lambda: len(seen) == 2)
    assert [ctx.output for ctx in seen] == [LONG, "Small."]


async def test_message_that_kills_each_worker_that_reads_it_is_given_up(
    client, transport, monkeypatch
):
    # With no one to forgive it, a stop in the midst of reading is what a crash leaves.
    reading = Hold()
    monkeypatch.setattr(OffsetTracker, "forgive_crash", lambda self, offset: None)
    monkeypatch.setattr(pieces, "_read_pieces", lambda *where: reading())
    handle = await client.agent("echo").start(LONG)
    for tries in range(1, MAX_ATTEMPTS + 2):
        async with Worker(client, [echo()]):
            await reading.reached(tries)
    async with Worker(client, [echo()]):
        assert "out of memory" in (await fault_of(handle)).message
        assert (await dead_letter(client)).is_replayable


async def test_conversation_keeps_a_photo_in_its_place_and_outlives_a_bad_file(client):
    desk, model = agent("A cat.", "Black.")
    photo = FilePart("image/png", data=b"\x89PNG" + LONG.encode())
    async with Worker(client, [desk]):
        pass
    chat = client.agent("agent").conversation("ada")
    prompts = ["What is this?", photo], FilePart("application/zip", data=b"PK"), "Its colour?"
    first, bad, last = [await chat.start(prompt) for prompt in prompts]
    async with Worker(client, [desk]):
        assert [await output_of(first), await output_of(last)] == ["A cat.", "Black."]
        assert (await fault_of(bad)).error_type == FaultTypes.MODEL_FILE_UNSUPPORTED
        assert (await chat.history())[0].parts[0].content[1].data == photo.data
    assert model.requests[1].messages[0].content == "What is this?"

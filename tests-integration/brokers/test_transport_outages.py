"""The Kafka transport when its broker is absent, frozen or restarted."""

import asyncio
import gc
import socket
import weakref
from contextlib import suppress
from functools import partialmethod

import pytest
from aiokafka.client import AIOKafkaClient
from aiokafka.conn import AIOKafkaConnection
from aiokafka.errors import KafkaConnectionError, MessageSizeTooLargeError
from ktables import KafkaTable

from calfkit_client.broker.kafka.direct.broker_socket import BrokerSocket
from calfkit_client.broker.transport import KTableReaderTuning, TopicPartition
from calfkit_core.exceptions import MeshUnavailableError
from harness import eventually, unique
from harness.brokers.other_systems import remove_records
from harness.brokers.transports import new_topic, values
from harness.names import free_port

pytestmark = pytest.mark.slow_on_tansu


async def test_unreachable_broker_is_named_with_advice(opened):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(MeshUnavailableError, match=f"{address}.*ck dev mesh start"):
        await opened.connect(address)


async def test_server_that_never_answers_is_given_up(opened):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(MeshUnavailableError, match=f"{address}.*answer"):
            await opened.connect(address, request_timeout_ms=300)


@pytest.mark.xdist_group("tansu")
async def test_silent_server_in_the_list_is_passed_over(opened, tansu_broker, monkeypatch):
    monkeypatch.setattr("calfkit_client.broker.kafka.transport._CONNECT_TIMEOUT", 1.5)
    monkeypatch.setattr("random.shuffle", lambda servers: None)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        servers = f"127.0.0.1:{silent.getsockname()[1]},{tansu_broker.address}"
        transport = await opened.connect(servers, request_timeout_ms=1500)
        assert await new_topic(transport)


@pytest.mark.xdist_group("tansu")
async def test_write_that_outlives_its_producer_fails_rather_than_hangs(opened, tansu_broker):
    transport = await opened.connect(tansu_broker.address, request_timeout_ms=1000)
    writing = asyncio.create_task(transport.send(unique("unknown"), b"key", b"value"))
    await transport.close()
    with pytest.raises(MeshUnavailableError):
        await asyncio.wait_for(writing, 30)


async def test_everything_fails_clearly_in_an_outage_and_works_after_it(
    opened, private_broker, caplog
):
    transport = await opened.connect(private_broker.address, request_timeout_ms=1500)
    log, rows = TopicPartition(await new_topic(transport), 0), {}
    _, seen = opened.read(transport, log)
    watch = await transport.watch(log.topic, rows.__setitem__, KTableReaderTuning(), 30)
    opened.push_async_callback(watch.close)
    member = await opened.join(transport, unique("group"), [log.topic])
    await transport.append(log, [(b"old", b"1"), (b"old", b"2"), (b"old", b"3")])
    await eventually(lambda: len(seen) == 3)

    # Tansu would come back from a restart empty, so it is frozen instead.
    restarts = private_broker.name == "kafka"
    private_broker.kill() if restarts else private_broker.pause()
    *failures, committed = await asyncio.gather(
        transport.send(log.topic, b"lost", None),
        transport.append(log, [(b"lost", None)]),
        transport.describe([log.topic]),
        transport.offsets(log),
        member.membership.committed(log),
        watch.sync(),
        member.membership.commit({log: 1}),
        return_exceptions=True,
    )
    assert [type(failure) for failure in failures] == [MeshUnavailableError] * 6
    assert committed is False
    if restarts:
        await private_broker.start()
    else:
        private_broker.resume()

    async def written():
        with suppress(MeshUnavailableError):
            await transport.send(log.topic, b"new", b"after")
            await watch.sync()
            return True

    await eventually(written, 60)
    assert rows["new"] == b"after"
    await eventually(lambda: b"after" in values(seen))
    assert [record.offset for record in seen] == list(range(len(seen)))
    await eventually(lambda: member.membership.commit({log: 1}), 60)
    assert len(caplog.records) < 40


@pytest.mark.xdist_group("kafka")
async def test_idempotent_producer_writes_again_after_the_broker_refused_a_record(
    opened, kafka_broker
):
    transport = await opened.connect(kafka_broker.address, enable_idempotence=True)
    log = TopicPartition(await new_topic(transport, configs={"max.message.bytes": "1000"}), 0)
    await transport.send(log.topic, b"key", b"before")
    with pytest.raises(MessageSizeTooLargeError):
        await transport.send(log.topic, b"key", bytes(2000))
    await transport.send(log.topic, b"key", b"after")
    assert await transport.append(log, [(b"key", b"later")]) == [2]


@pytest.mark.xdist_group("kafka")
async def test_refusal_that_aiokafka_has_no_name_for_is_not_called_silence(opened, kafka_broker):
    transport = await opened.connect(kafka_broker.address)
    compacted = await new_topic(transport, configs={"cleanup.policy": "compact"})
    with pytest.raises(MeshUnavailableError, match=r"refused.*log has the reason"):
        await transport.send(compacted, None, b"no key", partition=0)


async def test_reader_and_member_outlive_an_error_inside_aiokafka(opened, broker, monkeypatch):
    transport = await opened.connect(broker.address, request_timeout_ms=1500)
    log = TopicPartition(await new_topic(transport), 0)
    _, seen = opened.read(transport, log)
    member = await opened.join(transport, unique("group"), [log.topic])
    unbroken = {"FetchRequest", "HeartbeatRequest"}

    async def break_each_once(connection, send, request, **options):
        if (kind := type(request).__name__) in unbroken:
            unbroken.remove(kind)
            raise KeyError(1)  # As when two requests time out on one connection.
        return await send(connection, request, **options)

    rebalances = member.rebalances
    for kind in AIOKafkaConnection, BrokerSocket:
        monkeypatch.setattr(kind, "send", partialmethod(break_each_once, kind.send))
    await eventually(lambda: not unbroken)
    await transport.send(log.topic, b"key", b"value")
    await eventually(lambda: values(seen) == [b"value"])
    await eventually(lambda: member.rebalances > rebalances and member.partitions == [log], 60)


@pytest.mark.xdist_group("kafka")
async def test_commit_that_fails_after_it_timed_out_logs_no_traceback(
    opened, kafka_broker, monkeypatch, caplog
):
    transport = await opened.connect(kafka_broker.address, request_timeout_ms=1500)
    log = TopicPartition(await new_topic(transport), 0)
    member = await opened.join(transport, unique("group"), [log.topic])
    send, timed_out = AIOKafkaClient.send, asyncio.Event()

    async def fail_late(client, node, request, **options):
        if type(request).__name__ == "OffsetCommitRequest" and not timed_out.is_set():
            await timed_out.wait()
            raise KafkaConnectionError()
        return await send(client, node, request, **options)

    monkeypatch.setattr(AIOKafkaClient, "send", fail_late)
    assert not await member.membership.commit({log: 1})
    timed_out.set()
    await eventually(lambda: member.membership.commit({log: 1}))
    gc.collect()
    assert "Traceback" not in caplog.text


@pytest.mark.xdist_group("kafka")
@pytest.mark.filterwarnings("ignore:Unclosed AIOKafkaConnection")
async def test_start_that_is_cut_short_logs_nothing(opened, kafka_broker, monkeypatch, caplog):
    send, asked = AIOKafkaConnection.send, weakref.WeakSet()

    def never_answered(connection, request, **options):
        if type(request).__name__ != "MetadataRequest":
            return send(connection, request, **options)
        asked.add(connection)
        return asyncio.Event().wait()

    monkeypatch.setattr(AIOKafkaConnection, "send", never_answered)
    starting = asyncio.create_task(opened.connect(kafka_broker.address))
    await eventually(lambda: len(asked))
    starting.cancel()
    await asyncio.wait([starting])
    del starting
    await eventually(lambda: gc.collect() >= 0 and not asked)
    await asyncio.sleep(0)
    assert caplog.text == ""


@pytest.mark.xdist_group("kafka")
async def test_records_that_were_removed_unread_are_warned_of(opened, kafka_broker, caplog):
    transport = await opened.connect(kafka_broker.address)
    log = TopicPartition(await new_topic(transport), 0)
    await transport.append(log, [(b"key", b"%d" % number) for number in range(5)])
    await remove_records(kafka_broker, log, before=3)

    _, from_the_start = opened.read(transport, log)
    await eventually(lambda: values(from_the_start) == [b"3", b"4"])
    assert caplog.text == ""
    _, resumed = opened.read(transport, log, offset=1)
    await eventually(lambda: values(resumed) == [b"3", b"4"])
    assert caplog.text.count("no longer has offset 1, so reading goes on from 3") == 1


@pytest.mark.xdist_group("kafka")
async def test_table_that_froze_forgets_a_row_whose_tombstone_it_never_saw(
    opened, kafka_broker, monkeypatch
):
    transport = await opened.connect(kafka_broker.address)
    log, rows, tables = TopicPartition(await new_topic(transport), 0), {}, []
    start, may_start = KafkaTable.start, asyncio.Event()

    async def start_when_allowed(table):
        if tables:
            await may_start.wait()
        tables.append(table)
        await start(table)

    monkeypatch.setattr(KafkaTable, "start", start_when_allowed)
    await transport.append(log, [(b"gone", b"1")])
    watch = await transport.watch(log.topic, rows.__setitem__, KTableReaderTuning(), 30)
    opened.push_async_callback(watch.close)
    await tables[0].stop()
    tables[0]._failure = OSError()
    await transport.append(log, [(b"gone", None), (b"kept", b"2")])
    await remove_records(kafka_broker, log, before=2)
    may_start.set()
    await eventually(lambda: rows == {"gone": None, "kept": b"2"})


@pytest.mark.xdist_group("kafka")
async def test_log_gives_every_row_of_a_key_and_keeps_none(opened, kafka_broker, monkeypatch):
    transport = await opened.connect(kafka_broker.address)
    log, rows = TopicPartition(await new_topic(transport), 0), []
    monkeypatch.delattr(KafkaTable, "start")  # A table would hold each key for good.
    await transport.append(log, [(b"run", b"1"), (b"run", b"2")])
    watch = await transport.watch(
        log.topic, lambda _, row: rows.append(row), KTableReaderTuning(), 30, is_log=True
    )
    opened.push_async_callback(watch.close)
    await transport.append(log, [(b"run", b"3")])
    await watch.sync()
    assert rows == [b"1", b"2", b"3"]


@pytest.mark.xdist_group("kafka")
async def test_setting_that_the_broker_refuses_is_named(opened, kafka_broker):
    transport = await opened.connect(kafka_broker.address, session_timeout_ms=100)
    with pytest.raises(MeshUnavailableError, match=r"group\.min\.session\.timeout\.ms"):
        await opened.join(transport, unique("group"), [await new_topic(transport)])

"""The Kafka transport when its broker is absent, frozen, restarted or strict."""

import asyncio
import socket
from contextlib import suppress

import pytest
from faststream.security import SASLScram512

from calfkit_client.transport import KTableReaderTuning, TopicInfo, TopicPartition, TopicSpec
from calfkit_core.exceptions import MeshUnavailableError, MissingTopicsError
from harness import eventually, unique
from harness.names import free_port
from harness.transports import new_topic, values


async def test_unreachable_broker_is_named_with_advice(opened):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(MeshUnavailableError, match=f"{address}.*ck dev mesh start"):
        await opened.connect(address)


async def test_server_that_never_answers_is_given_up(opened):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(MeshUnavailableError, match=f"{address}.*answer"):
            await opened.connect(address, request_timeout_ms=300)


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
async def test_cluster_serves_through_the_loss_and_return_of_a_broker(opened, kafka_cluster):
    transport = await opened.connect(kafka_cluster.address, enable_idempotence=True)
    topic = await new_topic(transport, 3)
    partitions = [TopicPartition(topic, number) for number in range(3)]
    _, seen = opened.read(transport, *partitions)

    async def write_everywhere(offset):
        for partition in partitions:
            assert await transport.append(partition, [(b"key", b"value")]) == [offset]
            assert await transport.describe([topic]) == {topic: TopicInfo(3, 3)}

    await write_everywhere(0)
    kafka_cluster.brokers[0].kill()
    await write_everywhere(1)
    await kafka_cluster.brokers[0].start()
    await write_everywhere(2)
    await eventually(lambda: len(seen) == 9)


@pytest.mark.xdist_group("kafka")
class TestScramOverTls:
    @pytest.fixture
    def log_in(self, opened, secure_broker):
        def connect(username, password=secure_broker.password):
            security = SASLScram512(username, password, ssl_context=secure_broker.ssl_context())
            return opened.connect(secure_broker.address, security=security)

        return connect

    async def test_every_kind_of_connection_logs_in(self, opened, secure_broker, log_in):
        transport = await log_in(secure_broker.username)
        log, rows = TopicPartition(await new_topic(transport), 0), {}
        await transport.send(log.topic, b"key", b"value")
        _, seen = opened.read(transport, log)
        await (await transport.watch(log.topic, rows.__setitem__, KTableReaderTuning(), 30)).close()
        assert rows == {"key": b"value"}
        assert (await opened.join(transport, unique("group"), [log.topic])).partitions == [log]
        await eventually(lambda: values(seen) == [b"value"])

    async def test_wrong_password_is_the_stated_reason(self, secure_broker, log_in, caplog):
        with pytest.raises(MeshUnavailableError, match="authentication failed") as raised:
            await log_in(secure_broker.username, "wrong-horse")
        assert "wrong-horse" not in f"{raised.value}{caplog.text}"

    async def test_user_without_rights_is_told_what_was_denied(self, opened, secure_broker, log_in):
        topic = await new_topic(await log_in(secure_broker.username))
        guest = await log_in(secure_broker.guest)
        wanted = TopicSpec(unique("denied"), 1, None, {})
        assert (await guest.create([wanted], 30_000)).unauthorized == [wanted.name]
        assert await guest.configs(topic) is None
        with pytest.raises(MissingTopicsError, match=topic):
            await guest.send(topic, b"key", b"value")
        with pytest.raises((MeshUnavailableError, MissingTopicsError), match="may not"):
            await opened.join(guest, unique("group"), [topic])

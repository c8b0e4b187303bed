"""Three brokers, behind proxies that go silent. Only a timeout ever differs from the defaults."""

import asyncio
from contextlib import suppress

import pytest

from calfkit import ProvisioningConfig
from calfkit.exceptions import MeshUnavailableError
from calfkit.provisioning import provision_topics
from calfkit_client.broker.kafka.direct.broker_socket import BrokerSocket
from calfkit_client.broker.transport import KTableReaderTuning, TopicPartition
from harness import eventually, unique
from harness.brokers.proxy import Proxy
from harness.brokers.transports import new_topic, values
from harness.kafka import KafkaBroker, KafkaCluster
from harness.names import free_port
from harness.nodes.shop import PATIENCE, Shop, named

pytestmark = pytest.mark.timeout(400)

QUICK = {"request_timeout_ms": 3000}
# A connection is told by the API key of its last request.
ROLES = {
    "producer": {0},
    "consumers and tables": {1},
    "offsets and metadata": {2, 3},
    "coordinator": {8, 9, 12},
    "admin": {19, 32},
    "all": None,
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    selector = {
        "replica.selector.class": "org.apache.kafka.common.replica.RackAwareReplicaSelector"
    }
    racked = KafkaCluster(tmp_path_factory.mktemp("cluster"), selector, routes=1)
    for broker in racked.brokers:
        broker.settings["broker.rack"] = f"rack-{broker.settings['node.id']}"
    with racked:
        yield racked


@pytest.fixture
async def route(cluster):
    async with cluster.routes[0] as entered:
        yield entered


async def works(attempt):
    with suppress(MeshUnavailableError):
        await attempt()
        return True


@pytest.mark.parametrize("role", ROLES)
async def test_each_kind_of_connection_is_replaced_when_it_goes_silent(route, opened, role):
    transport = await opened.connect(route.address, **QUICK)
    log, rows, group = TopicPartition(await new_topic(transport), 0), {}, unique("group")
    _, seen = opened.read(transport, log)
    watch = await transport.watch(log.topic, rows.__setitem__, KTableReaderTuning(), 30)
    opened.push_async_callback(watch.close)
    member = await opened.join(transport, group, [log.topic])
    await transport.send(log.topic, b"key", b"before")
    await eventually(lambda: seen and rows)

    assert route.forget(ROLES[role])

    await eventually(lambda: works(lambda: transport.send(log.topic, b"key", b"after")), 60)
    await eventually(lambda: b"after" in values(seen) and rows == {"key": b"after"}, 60)
    assert [record.offset for record in seen] == list(range(len(seen)))
    await eventually(lambda: works(watch.sync), 60)
    await eventually(lambda: works(lambda: transport.delete(unique("absent"))), 60)
    # aiokafka by itself would wait for its coordinator for over a minute.
    await eventually(lambda: member.membership.commit({log: 1}), 55)
    await eventually(lambda: not transport.troubles(), 60)


async def test_reader_in_a_rack_reads_from_its_replica_until_that_is_cut_off(
    cluster, route, opened, monkeypatch
):
    writer = await opened.connect(cluster.address)
    log = TopicPartition(await new_topic(writer), 0)
    leader = await cluster.leader_of(log.topic)
    near = next(n for n, broker in enumerate(cluster.brokers, 1) if broker is not leader)
    send, sources = BrokerSocket.send, []

    async def noting_sources(connection, request):
        response = await send(connection, request)
        if type(request).__name__ == "FetchRequest" and response.topics[0][1][0][-1]:
            sources.append(connection.address)
        return response

    monkeypatch.setattr(BrokerSocket, "send", noting_sources)
    await eventually(cluster.is_in_sync)
    await writer.send(log.topic, b"key", b"near")
    reader = await opened.connect(route.address, client_rack=f"rack-{near}", **QUICK)
    _, seen = opened.read(reader, log)
    await eventually(lambda: seen)
    assert sources == [f"127.0.0.1:{route.proxies[near - 1].port}"]

    with route.proxies[near - 1].cut():
        await writer.send(log.topic, b"key", b"far")
        await eventually(lambda: values(seen) == [b"near", b"far"], 60)


async def test_worker_and_caller_serve_again_after_all_their_connections_go_silent(
    route, processes
):
    async with Shop(route.address, processes) as shop:
        worker = await shop.worker("agent", "quote")
        shop.hold("quote", open_runs := named("open", 8))
        await shop.order(open_runs, ["quote"])
        await shop.until_called("quote", open_runs)

        assert route.forget()
        shop.release()
        await shop.order(named("later", 8), ["quote"])
        assert not await shop.finish()
        await eventually(lambda: worker.health().ready, 60)


async def test_worker_cut_off_from_every_broker_stays_live_and_serves_again(route, processes):
    async with Shop(route.address, processes, **QUICK) as shop:
        worker, lives = await shop.worker("agent", "quote"), set()

        def has_waited_long():
            lives.add(worker.health().live)
            return loop.time() > until and not worker.health().ready

        loop = asyncio.get_running_loop()
        with route.cut():
            until = loop.time() + 6 * QUICK["request_timeout_ms"] / 1000
            await eventually(has_waited_long, 60)
            assert route.address.partition(",")[0] in " ".join(worker.health().problems)
        await eventually(lambda: works(lambda: shop.order(["after"], ["quote"])), 60)
        assert not await shop.finish()
        await eventually(lambda: lives.add(worker.health().live) or worker.health().ready, 60)
        assert lives == {True}


async def test_worker_that_cannot_reach_one_broker_is_not_live_and_gives_way(
    cluster, route, processes
):
    async with Shop(cluster.address, processes) as shop:
        await shop.worker("agent", "quote")
        stuck = await shop.worker("agent", address=route.address, connect=QUICK)
        # It leads the first and the last of four partitions, so each replica needs it.
        leader = await cluster.leader_of(f"agent.{shop.agent}.private.input")
        with route.proxies[cluster.brokers.index(leader)].cut():
            await shop.order(named("run", 16), ["quote"])
            await eventually(lambda: not stuck.health().live, PATIENCE)
            assert not await shop.finish()


async def test_topics_get_three_replicas_even_while_a_broker_is_down(cluster, opened):
    own, narrow = unique("own"), unique("narrow")
    cluster.brokers[0].kill()
    try:
        transport = await opened.connect(cluster.address)

        async def is_missed():
            led = (await cluster.layout())[probe]
            return all(1 not in part["isr"] for part in led)

        probe = await new_topic(transport)
        await eventually(is_missed, 60)
        await provision_topics(cluster.address, [own], ProvisioningConfig(num_partitions=2))
        await provision_topics(cluster.address, [narrow], ProvisioningConfig(replication_factor=2))
        found = await transport.describe([own, narrow])
        assert [found[topic].replicas for topic in (own, narrow)] == [3, 2]
        in_sync = [(await transport.configs(t))["min.insync.replicas"] for t in (own, narrow)]
        assert in_sync == ["2", "1"]
    finally:
        await cluster.brokers[0].start()
        await eventually(cluster.is_in_sync, PATIENCE)


async def test_topics_that_a_broker_made_anew_get_their_replicas_and_settings(
    cluster, processes, opened
):
    operator = await opened.connect(cluster.address)
    async with Shop(cluster.address, processes) as shop:
        await shop.worker("agent", "quote")
        topics = ["calf.cancellations", f"agent.{shop.agent}.private.input"]
        before = await operator.describe(topics)
        settings = [await operator.configs(topic) for topic in topics]
        for topic in topics:
            await operator.delete(topic)

        async def is_as_before():
            found = await operator.describe(topics)
            if found != before or any(found[topic].id == before[topic].id for topic in topics):
                return False
            return [await operator.configs(topic) for topic in topics] == settings

        await eventually(is_as_before, 60)
        await shop.order(named("run", 8), ["quote"])
        assert not await shop.finish()


async def test_leader_that_dies_before_its_followers_copy_loses_no_accepted_run(cluster, processes):
    async with Shop(cluster.address, processes) as shop:
        first = await shop.worker("agent", "quote")
        await shop.order(named("early", 16), ["quote"])
        await shop.finish()
        await first.stop()

        leader = await cluster.leader_of(f"agent.{shop.agent}.private.input")
        followers = [broker for broker in cluster.brokers if broker is not leader]
        for follower in followers:
            follower.pause()
        try:
            await asyncio.sleep(0.6)  # Until their last fetches have been answered.
            orders = [asyncio.create_task(shop.order([r], ["quote"])) for r in named("run", 40)]
            await asyncio.wait(orders, timeout=1)
            leader.kill()
        finally:
            for follower in followers:
                follower.resume()
        try:
            await asyncio.gather(*orders)
            await shop.worker("agent", "quote")
            assert not await shop.finish()
        finally:
            await leader.start()
            await eventually(cluster.is_in_sync, PATIENCE)


@pytest.mark.parametrize(("options", "warnings"), [({}, 0), ({"acks": 1}, 1)])
async def test_producer_that_does_not_wait_for_replicas_is_warned_of(
    cluster, processes, caplog, options, warnings
):
    async with Shop(cluster.address, processes, **options) as shop:
        await shop.worker("quote")
    assert caplog.text.count("the producer waits only for the leader") == warnings


async def test_broker_that_moves_is_found_again_through_the_address_that_was_given(
    tmp_path, processes
):
    broker, key = KafkaBroker(tmp_path), "advertised.listeners"
    old = broker.add_proxy("OUTSIDE")
    entrance, new = Proxy(free_port(), old.target), Proxy(free_port(), old.target)
    with broker:
        async with entrance, new, Shop(f"127.0.0.1:{entrance.port}", processes, **QUICK) as shop:
            async with old:
                await shop.worker("agent", "quote")
                await shop.order(["before"], ["quote"])
                await shop.finish()
            broker.settings[key] = broker.settings[key].replace(f":{old.port}", f":{new.port}")
            await broker.restart()
            await eventually(lambda: works(lambda: shop.order(["after"], ["quote"])), 60)
            assert not await shop.finish()

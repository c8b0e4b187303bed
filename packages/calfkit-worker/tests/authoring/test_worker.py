"""A worker's arguments, and the rules of starting and stopping."""

import asyncio
import gc
import signal

import pytest

from calfkit import Client, LifecycleConfigError, Tools, Worker, agent_tool, consumer
from calfkit.models import Call
from harness import eventually
from harness.authoring import agent, caller, node, raises, topic_of

SIGNALS = [signal.SIGINT, signal.SIGTERM]


@pytest.fixture
def shop():
    return node("shop", lambda ctx: "sold")


class Held:
    """A node whose steps all wait for `release`."""

    def __init__(self, name="held"):
        self.node = node(name, self._run)
        self.release = asyncio.Event()
        self.running = self.most = 0

    async def _run(self, ctx):
        self.running += 1
        self.most = max(self.most, self.running)
        await self.release.wait()
        self.running -= 1
        return "done"


async def ask(client, name):
    return (await client.agent(name).execute("go", timeout=30)).output


@pytest.mark.parametrize(("arguments", "cap"), [((), 1), ((3,), 3)])
async def test_max_workers_caps_each_node_apart(client, arguments, cap):
    both = Held("a"), Held("b")
    async with Worker(client, [held.node for held in both], *arguments):
        handles = [await client.agent(name).start("go") for name in "ab" * 8]
        await eventually(lambda: all(held.running == cap for held in both))
        for held in both:
            held.release.set()
        await asyncio.gather(*(handle.result(timeout=30) for handle in handles))
    assert [held.most for held in both] == [cap, cap]


async def test_one_runs_calls_to_a_node_stay_in_order_however_many_workers_it_has(client):
    log = []

    async def work(ctx):
        log.append(ctx.payload)
        await ask(client, "shop")
        log.append(ctx.payload)

    def spread(ctx):
        calls = [Call(topic_of("work"), ctx.state, body=n) for n in range(5)]
        return "done" if ctx.callee_results else calls

    nodes = [node("spread", spread), node("work", work), node("shop", lambda ctx: "")]
    async with Worker(client, nodes, max_workers=8):
        await ask(client, "spread")
    assert log == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


async def test_a_run_that_waits_for_a_callee_holds_no_slot(client):
    held = Held()
    async with Worker(client, [caller("held")]), Worker(client, [held.node], 4):
        handles = [await client.agent("caller").start("go") for _ in range(4)]
        await eventually(lambda: held.running == 4)
        held.release.set()
        await asyncio.gather(*(handle.result(timeout=30) for handle in handles))


async def test_nodes_are_added_until_the_start(client, shop):
    worker = Worker(client)
    worker.add_nodes(shop, shop)
    async with worker as entered:
        assert entered is worker
        assert await ask(client, "shop") == "sold"
        with pytest.raises(LifecycleConfigError, match="has started"):
            worker.add_nodes(node("late", print))


async def test_a_tool_may_share_an_agents_name_and_group(client):
    tool = agent_tool(lambda: "tool", name="agent")
    async with Worker(client, [agent("agent")[0], tool], group_id="team"):
        assert await ask(client, "agent") == "agent"


@pytest.mark.parametrize(
    ("arguments", "error", "advice"),
    [
        ({"nodes": [print]}, TypeError, "is not a node"),
        ({"nodes": [Tools("add")]}, TypeError, "only names a node"),
        ({"nodes": [node("twin", print), agent(name="twin")[0]]}, ValueError, "Two nodes"),
        *(({"max_workers": n}, ValueError, "max_workers") for n in (0, 1.5, "2", True)),
        *(
            ({"extra_subscribe_kwargs": {name: 1}}, ValueError, "max_message_bytes")
            for name in ("max_partition_fetch_bytes", "fetch_max_bytes")
        ),
        ({"extra_publish_kwargs": {"max_request_size": 1}}, ValueError, "max_message_bytes"),
        ({"extra_subscribe_kwargs": {"enable_auto_commit": True}}, ValueError, "guarantees"),
        ({"extra_subscribe_kwargs": {"auto_offset_reset": "first"}}, ValueError, "'earliest'"),
        ({"extra_publish_kwargs": {"linger": 5}}, TypeError, "Did you mean 'linger_ms'"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_connection(arguments, error, advice):
    with pytest.raises(error, match=advice):
        Worker(Client.connect("127.0.0.1:1"), **arguments)


async def test_a_worker_has_an_id_of_its_own_which_is_also_its_default_name(client):
    one, two, named = Worker(client), Worker(client), Worker(client, id="w-1", name="billing")
    assert one.name == one.id != two.id
    assert (named.id, named.name) == ("w-1", "billing")


async def test_replicas_that_share_a_name_do_not_hide_each_other(client):
    talker, _ = agent()
    async with Worker(client, [talker], name="billing"):
        async with Worker(client, [talker], name="billing"):
            pass
        assert "agent" in await client.mesh.get_agents()


async def test_a_worker_starts_once(client, shop):
    worker = Worker(client, [shop])
    await worker.start()
    for _ in ("while it serves", "after it has stopped"):
        for begin in (worker.start, worker.run):
            with pytest.raises(LifecycleConfigError, match="only once"):
                await begin()
        await worker.stop()


async def test_stop_is_safe_before_the_start_twice_at_once_and_again(client, shop):
    worker, stops = Worker(client, [shop]), []
    worker.after_shutdown(stops.append)
    await worker.stop()
    await worker.start()
    assert await ask(client, "shop") == "sold"
    await asyncio.gather(worker.stop(), worker.stop())
    await worker.stop()
    assert len(stops) == 1


@pytest.mark.parametrize("by_cancel", [False, True])
async def test_a_start_that_hangs_can_be_stopped_and_closes_what_it_opened(client, by_cancel):
    worker, log = Worker(client), []

    @worker.resource("first")
    def first(ctx):
        yield log.append("opened")
        log.append("closed")

    worker.on_startup(lambda ctx: asyncio.Event().wait())
    starting = asyncio.create_task(worker.start())
    await eventually(lambda: log)
    if by_cancel:
        starting.cancel()
    else:
        await worker.stop()
    await asyncio.wait([starting])
    assert (log, starting.cancelled()) == (["opened", "closed"], by_cancel)


async def test_stop_lets_a_running_step_finish_before_resources_close(client):
    held, closed_while_running = Held(), []
    worker = Worker(client, [held.node])
    worker.on_shutdown(lambda ctx: asyncio.get_running_loop().call_soon(held.release.set))
    worker.after_shutdown(lambda ctx: closed_while_running.append(held.running))
    async with worker:
        handle = await client.agent("held").start("go")
        await eventually(lambda: held.running)
    assert (await handle.result(timeout=30)).output == "done"
    assert closed_while_running == [0]


async def test_a_call_made_between_two_workers_is_served_by_the_second(client, shop):
    async with Worker(client, [shop]):
        pass
    handle = await client.agent("shop").start("go")
    async with Worker(client, [shop]):
        assert (await handle.result(timeout=30)).output == "sold"


@pytest.mark.parametrize("phase", ["on_startup", "after_startup"])
async def test_a_hook_can_stop_its_own_worker(client, shop, phase):
    worker, stops = Worker(client, [shop]), []
    getattr(worker, phase)(lambda ctx: worker.stop())
    worker.after_shutdown(stops.append)
    await worker.run()
    assert len(stops) == 1


async def test_a_node_can_stop_its_own_worker(client):
    finished = []

    @consumer(subscribe_topics="out")
    async def once(ctx):
        await worker.stop()
        finished.append(ctx.output)

    worker = Worker(client, [node("source", lambda ctx: "news", publish_topic="out"), once])
    worker.after_startup(lambda ctx: client.agent("source").send("go"))
    await worker.run()
    assert finished == ["news"]


async def test_run_raises_what_stopped_the_start(client):
    worker = Worker(client)
    worker.on_startup(raises(OSError("no database")))
    with pytest.raises(OSError, match="no database"):
        await worker.run()


async def test_cancelling_run_stops_the_worker(client, shop):
    worker, stops = Worker(client, [shop]), []
    worker.after_shutdown(stops.append)
    running = asyncio.create_task(worker.run())
    await ask(client, "shop")
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled()
    assert len(stops) == 1


@pytest.mark.parametrize("number", SIGNALS)
async def test_only_run_handles_signals_and_it_gives_them_back(client, number):
    before = signal.getsignal(number)
    async with Worker(client):
        assert signal.getsignal(number) == before

    worker = Worker(client)
    worker.after_startup(lambda ctx: signal.raise_signal(number))
    await worker.run()
    assert signal.getsignal(number) == before


async def test_only_run_sets_the_garbage_collector_and_it_sets_it_back(client, shop):
    def collector():
        return gc.get_threshold(), gc.get_freeze_count()

    before = collector()
    async with Worker(client, [shop]):
        assert collector() == before

    worker = Worker(client, [shop])
    running = asyncio.create_task(worker.run())
    await eventually(lambda: gc.get_freeze_count() > before[1])
    assert gc.get_threshold() > before[0]
    await worker.stop()
    await running
    assert collector() == (before[0], 0)


async def test_a_second_signal_leaves_a_running_step_to_the_next_worker(client):
    held = Held()
    worker = Worker(client, [held.node])
    loop = asyncio.get_running_loop()
    worker.on_shutdown(lambda ctx: loop.call_soon(signal.raise_signal, signal.SIGTERM))
    running = asyncio.create_task(worker.run())
    handle = await client.agent("held").start("go")
    await eventually(lambda: held.running)
    signal.raise_signal(signal.SIGTERM)
    await running

    async with Worker(client, [node("held", lambda ctx: "second")]):
        assert (await handle.result(timeout=30)).output == "second"


async def test_a_stopped_worker_leaves_no_task_behind(client):
    nodes = [node("shop", lambda ctx: "sold", subscribe_topics="in", publish_topic="out")]
    async with Worker(client, nodes):
        await ask(client, "shop")  # The client starts its own tasks on first use.
    before = asyncio.all_tasks()
    async with Worker(client, nodes):
        await ask(client, "shop")
    await eventually(lambda: asyncio.all_tasks() <= before)

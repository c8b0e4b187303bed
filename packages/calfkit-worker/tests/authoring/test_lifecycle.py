"""Hooks and resources, on nodes and workers."""

import anyio
import pytest

from calfkit import (
    LifecycleConfigError,
    LifecycleContext,
    ResourceSetupContext,
    ServingContext,
    ToolContext,
    Worker,
    agent_tool,
)
from calfkit.testing import tool_call
from harness.authoring import agent, node, raises

PHASES = ["on_startup", "after_startup", "on_shutdown", "after_shutdown"]


@pytest.fixture
def shop():
    return node("shop", lambda ctx: dict(ctx.resources))


@pytest.fixture
def worker(client, shop):
    return Worker(client, [shop])


def trace(owner, name, log):
    """Give `owner` one hook of each kind and a resource, which all write to `log`."""
    for phase in PHASES:
        getattr(owner, phase)(lambda ctx, phase=phase: log.append(f"{name} {phase}"))

    @owner.resource(name)
    async def resource(ctx):
        log.append(f"{name} opens")
        yield name
        log.append(f"{name} closes")


async def resources_seen_by(client, name):
    return (await client.agent(name, output_type=dict).execute("go", timeout=30)).output


async def test_the_worker_starts_before_its_nodes_and_ends_after_them(worker, shop):
    log = []
    trace(shop, "node", log)
    trace(worker, "worker", log)
    async with worker:
        log.append("serving")

    assert log == [
        *("worker on_startup", "worker opens", "node on_startup", "node opens"),
        *("worker after_startup", "node after_startup", "serving"),
        *("node on_shutdown", "worker on_shutdown"),
        *("node closes", "node after_shutdown", "worker closes", "worker after_shutdown"),
    ]


async def test_hooks_and_resources_mix_freely_and_each_sees_those_declared_before(
    client, worker, shop
):
    closed = []

    @shop.on_startup
    async def configure(ctx):
        ctx.resources["url"] = "db://"

    @shop.resource("pool")
    def pool(ctx):
        yield ctx.resources["url"] + "pool"
        closed.append("pool")

    @shop.on_startup
    def migrate(ctx):
        ctx.resources["schema"] = ctx.resources["pool"] + "/v2"

    @shop.resource("cache")
    async def cache(ctx):
        yield None
        closed.append("cache")

    async with worker:
        seen = await resources_seen_by(client, "shop")

    assert seen == {"url": "db://", "pool": "db://pool", "schema": "db://pool/v2", "cache": None}
    assert closed == ["cache", "pool"]


@pytest.mark.parametrize("on_node", [True, False])
async def test_each_context_has_its_owner_and_only_the_outer_ones_can_write(worker, shop, on_node):
    owner, seen = shop if on_node else worker, []

    def note(ctx):
        try:
            ctx.resources["written"] = True
        except TypeError:
            seen.append((type(ctx), ctx.owner, "read-only"))
        else:
            seen.append((type(ctx), ctx.owner, "writable"))

    for phase in PHASES:
        assert getattr(owner, phase)(note) is note

    @owner.resource("key")
    def resource(ctx):
        yield note(ctx)

    async with worker:
        pass

    outer, inner = (LifecycleContext, owner, "writable"), (ServingContext, owner, "read-only")
    assert seen == [outer, (ResourceSetupContext, owner, "read-only"), inner, inner, outer]


async def test_a_nodes_resource_hides_the_workers_from_that_node_alone(client, worker, shop):
    worker.add_nodes(node("other", lambda ctx: dict(ctx.resources)))
    worker.on_startup(lambda ctx: ctx.resources.update(db="shared", mail="shared"))

    @shop.resource("db")
    def own(ctx):
        yield f"own, over {ctx.resources['db']}"

    async with worker:
        assert await resources_seen_by(client, "shop") == {
            "db": "own, over shared",
            "mail": "shared",
        }
        assert await resources_seen_by(client, "other") == {"db": "shared", "mail": "shared"}


async def test_a_tool_reads_its_own_resources_and_not_its_callers(client):
    @agent_tool
    def peek(ctx: ToolContext) -> str:
        return ",".join(ctx.resources)

    asking, _ = agent(tool_call("peek"), lambda asked: asked.messages[-1].content, tools=[peek])
    trace(peek, "mine", [])
    trace(asking, "theirs", [])
    async with Worker(client, [asking, peek]):
        assert (await client.agent("agent").execute("go", timeout=30)).output == "mine"


async def test_nodes_are_serving_during_both_serving_hooks(client, worker):
    answers = []

    async def ask(ctx):
        answers.append(await resources_seen_by(client, "shop"))

    worker.on_shutdown(worker.after_startup(ask))
    async with worker:
        pass
    assert answers == [{}, {}]


async def test_a_node_on_two_workers_has_its_resources_once_on_each(client, shop):
    log = []
    trace(shop, "node", log)
    async with Worker(client, [shop]):
        async with Worker(client, [shop]):
            pass
        assert await resources_seen_by(client, "shop") == {"node": "node"}
    assert (log.count("node opens"), log.count("node closes")) == (2, 2)


async def test_a_resource_may_hold_a_cancel_scope(worker, caplog):
    @worker.resource("tasks")
    async def tasks(ctx):
        async with anyio.create_task_group() as group:
            group.start_soon(anyio.sleep_forever)
            yield group
            group.cancel_scope.cancel()

    async with worker:
        pass
    assert not caplog.records


@pytest.mark.parametrize("phase", PHASES[:2])
async def test_a_failed_start_closes_what_it_opened(client, worker, shop, phase):
    log = []
    trace(worker, "worker", log)
    trace(shop, "node", log)
    getattr(shop, phase)(raises(OSError("no database")))

    with pytest.raises(OSError, match="no database"):
        await worker.start()

    for opening, closing in [("opens", "closes"), PHASES[::3], PHASES[1:3]]:
        for owner in ("worker", "node"):
            assert log.count(f"{owner} {opening}") == log.count(f"{owner} {closing}")
    assert log[-1] == "worker after_shutdown"
    await worker.stop()


async def test_a_resource_that_fails_is_named_and_leaves_nothing_to_close(worker):
    closed = []

    @worker.resource("db")
    def db(ctx):
        yield {}["url"]

    worker.after_shutdown(closed.append)
    with pytest.raises(KeyError, match="resource 'db'"):
        await worker.start()
    assert not closed


@pytest.mark.parametrize("error", [OSError("stuck"), SystemExit("stuck")])
async def test_a_failure_in_shutdown_is_logged_and_the_rest_still_closes(
    worker, shop, caplog, error
):
    log = []
    trace(worker, "worker", log)
    shop.after_shutdown(shop.on_shutdown(raises(error)))

    @shop.resource("stuck")
    def stuck(ctx):
        yield
        raise error

    async with worker:
        pass

    assert log[-3:] == ["worker on_shutdown", "worker closes", "worker after_shutdown"]
    assert caplog.text.count(f"{type(error).__name__}: stuck") == 3


async def test_a_resource_that_never_yields_stops_the_start(worker):
    @worker.resource("none")
    def none(ctx):
        yield from ()

    with pytest.raises(LifecycleConfigError, match="'none' ended without yielding"):
        await worker.start()


async def test_a_resource_that_yields_twice_is_closed_and_reported(worker, caplog):
    closed = []

    @worker.resource("twice")
    async def twice(ctx):
        try:
            yield 1
            yield 2
        finally:
            closed.append(True)

    async with worker:
        pass
    assert closed
    assert "'twice' yielded twice" in caplog.text


async def test_a_mesh_in_memory_has_no_kafka_broker_to_give(worker):
    worker.after_startup(lambda ctx: ctx.broker)
    with pytest.raises(LifecycleConfigError, match="needs Kafka"):
        await worker.start()


def generator(ctx):
    yield


@pytest.mark.parametrize(
    ("declare", "advice"),
    [
        (lambda x: x.resource(generator), "needs a key"),
        (lambda x: x.resource(""), "needs a key"),
        (lambda x: x.resource("k")(lambda ctx: 1), "must be a generator"),
        (lambda x: x.resource("k")(lambda: (yield)), "one argument"),
        (lambda x: [x.resource("k")(generator) for _ in "12"], "declared twice"),
        (lambda x: x.on_startup(generator), "cannot yield"),
        (lambda x: x.on_shutdown(lambda: None), "one argument"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(shop, declare, advice):
    with pytest.raises(LifecycleConfigError, match=advice):
        declare(shop)

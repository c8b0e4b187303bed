"""Meshes with the same node names on one broker."""

from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from calfkit import (
    Allow,
    Client,
    FaultTypes,
    Interactive,
    StatelessAgent,
    ToolContext,
    Worker,
    agent_tool,
    consumer,
)
from calfkit.exceptions import ApprovalNotPendingError, MissingTopicsError, TopicConfigError
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters
from harness import eventually
from harness.control import fault_of, neighbour, output_of, pending, produce

SPACES = "", "staging", "staging-2"


@pytest.fixture
async def deploy():
    """Deploys a desk and its tool in each namespace. `keys` are the idempotency keys they saw."""

    async def one(space, **options):
        keys = []

        @agent_tool
        def refund(ctx: ToolContext) -> str:
            keys.append(ctx.idempotency_key)
            return f"Paid in {space!r}."

        def model(request):
            last = request.messages[-1]
            return last.content if last.role == "tool" else tool_call("refund")

        desk = StatelessAgent("desk", model_client=ScriptedModel(model), tools=[refund], **options)
        desk.before_node(lambda ctx: keys.append(ctx.idempotency_key))
        client = await stack.enter_async_context(neighbour(mesh, namespace=space))
        await stack.enter_async_context(Worker(client, [desk, refund]))
        return SimpleNamespace(name=space, client=client, desk=client.agent("desk"), keys=keys)

    async def deploy(spaces=SPACES, **options):
        return [await one(space, **options) for space in spaces]

    async with MemoryMesh(namespace="idle") as mesh, AsyncExitStack() as stack:
        yield deploy


def are_apart(spaces):
    keys = [set(space.keys) for space in spaces]
    return all(keys) and len(set().union(*keys)) == sum(map(len, keys))


async def test_one_id_is_a_run_of_its_own_in_each_namespace(deploy):
    spaces = await deploy()
    for space in spaces:
        handle = await space.desk.start("Pay.", correlation_id="order-7")
        assert await output_of(handle) == f"Paid in {space.name!r}."
    assert are_apart(spaces)


async def test_approvals_and_cancels_stay_in_their_namespace(deploy):
    plain, staging, other = spaces = await deploy(permission=Interactive())
    handles = [await space.desk.start("Pay.", correlation_id="order-7") for space in spaces]
    [[first], [second], _] = [await pending(space.client) for space in spaces]
    with pytest.raises(ApprovalNotPendingError):
        await plain.client.approvals.resolve(second.id, Allow())
    await other.client.cancel("order-7")
    assert (await fault_of(handles[2])).error_type == FaultTypes.RUN_CANCELLED
    await plain.client.approvals.resolve(first.id, Allow())
    await staging.client.approvals.resolve(second.id, Allow())
    assert [await output_of(each) for each in handles[:2]] == ["Paid in ''.", "Paid in 'staging'."]


async def test_directory_and_dead_letters_stay_in_their_namespace(deploy):
    [staging] = await deploy(["staging"])
    await produce(staging.client, "agent.desk.private.input", b"Not a call.")
    await eventually(lambda: read_dead_letters(connection_of(staging.client).transport))
    assert list(await staging.client.mesh.get_agents()) == ["desk"]
    for space in "", "staging-2":
        async with neighbour(staging.client, namespace=space) as client:
            assert await client.mesh.get_agents() == await client.mesh.get_tools() == {}
            assert await read_dead_letters(connection_of(client).transport) == []


async def test_one_prefix_covers_all_but_the_users_own_topics(deploy):
    [staging] = await deploy(["staging"], subscribe_topics="orders", publish_topic="receipts")
    async with neighbour(staging.client, inbox_topic="web") as web:
        await web.agent(topic="orders").execute("Pay.", timeout=30)
    await staging.desk.execute("Pay.", timeout=30)
    broker = connection_of(web).broker.broker
    names = {*broker.specs, *broker.groups}
    assert {n for n in names if not n.startswith(("staging.", "idle."))} == {"orders", "receipts"}
    assert {web.inbox_topic, staging.client.inbox_topic} < names


async def test_record_on_a_users_topic_starts_a_run_in_each_namespace(deploy):
    spaces = await deploy(subscribe_topics="orders", prompt_from=lambda record: "Pay.")
    await produce(spaces[0].client, "orders", b'{"kind": "call", "correlation_id": "555-0100"}')
    await eventually(lambda: all(len(set(space.keys)) == 2 for space in spaces))
    assert are_apart(spaces)


async def test_output_on_a_users_topic_has_a_key_of_its_own_in_each_namespace(deploy):
    [staging], keys = await deploy(["staging"], publish_topic="receipts"), []
    async with AsyncExitStack() as stack:
        for space in SPACES:
            reader = consumer(subscribe_topics="receipts", name="audit")(
                lambda ctx: keys.append(ctx.idempotency_key)
            )
            client = await stack.enter_async_context(neighbour(staging.client, namespace=space))
            await stack.enter_async_context(Worker(client, [reader]))
        await staging.desk.execute("Pay.", timeout=30)
        await eventually(lambda: len(keys) == len(SPACES))
    assert len(set(keys)) == len(SPACES)


async def test_call_on_a_users_topic_is_served_in_its_senders_namespace_alone(deploy):
    spaces = await deploy(subscribe_topics="orders")
    for space in spaces * 2:  # On one partition, so that the second follows the others' first.
        handle = await space.client.agent(topic="orders").start("Pay.", correlation_id="order-7")
        assert await output_of(handle) == f"Paid in {space.name!r}."
    assert [len(set(space.keys)) for space in spaces] == [2, 2, 2]
    assert are_apart(spaces)


async def test_topic_of_another_namespace_is_not_written_to(deploy):
    staging, other = await deploy(SPACES[1:])
    with pytest.raises(TopicConfigError, match="of another"):
        await staging.client.agent(topic="staging-2.agent.desk.private.input").send("Pay.")
    assert other.keys == []


@pytest.mark.parametrize("inbox", [None, "web", "calf.ck.inbox"])
@pytest.mark.parametrize("space", SPACES[:2])
async def test_inbox_topic_lets_another_client_attach(deploy, space, inbox):
    [deployed] = await deploy([space])
    async with neighbour(deployed.client, inbox_topic=inbox) as first:
        sent = await first.agent("desk").send("Pay.")
        async with neighbour(first, inbox_topic=first.inbox_topic) as second:
            assert second.inbox_topic == first.inbox_topic
            assert await output_of(await second.attach(sent.correlation_id))
        assert first.inbox_topic in connection_of(first).broker.broker.specs


async def test_missing_agent_is_named_as_the_broker_names_it():
    async with MemoryMesh(namespace="staging") as mesh:
        client = Client(connection_of(mesh).broker, namespace="staging")
        with pytest.raises(MissingTopicsError, match=r"'staging\.agent\.desk.*namespace 'staging'"):
            await client.agent("desk").send("Pay.")
        await client.aclose()


@pytest.mark.parametrize(
    ("variable", "given", "prefix"),
    [
        ("staging", None, "staging.calf."),
        (" Staging\n", None, "staging.calf."),
        ("staging", "qa", "qa.calf."),
        ("staging", "", "calf."),
        ("", None, "calf."),
    ],
)
def test_argument_wins_over_the_variable(monkeypatch, variable, given, prefix):
    monkeypatch.setenv("CALFKIT_NAMESPACE", variable)
    assert Client.connect(namespace=given).inbox_topic.startswith(prefix)


@pytest.mark.parametrize(
    "name", ["a.b", "a b", "../x", "-a", "é", "\u212a", "a\nb", "x" * 65, "calf", "Agent", "*"]
)
def test_name_that_is_no_safe_prefix_is_refused(monkeypatch, name):
    with pytest.raises(ValueError, match=r"namespace="):
        Client.connect(namespace=name)
    monkeypatch.setenv("CALFKIT_NAMESPACE", name)
    with pytest.raises(ValueError, match="CALFKIT_NAMESPACE"):
        Client.connect()


def test_inbox_that_the_prefix_makes_too_long_is_refused():
    with pytest.raises(ValueError, match="Shorten it by"):
        Client.connect(namespace="staging", inbox_topic="x" * 249)

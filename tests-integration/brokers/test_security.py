"""SCRAM over TLS, and ACLs, on Apache Kafka."""

import asyncio
import re
import traceback
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import product
from pathlib import Path

import pytest
from faststream.security import SASLScram256, SASLScram512

from calfkit import (
    Allow,
    Client,
    FaultTypes,
    Interactive,
    StatelessAgent,
    ToolContext,
    Worker,
    agent_tool,
)
from calfkit.exceptions import ApprovalNotPendingError, MeshUnavailableError, MissingTopicsError
from calfkit.provisioning import provision_topics, topics_for_nodes
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters
from calfkit_client.timeline.words import read_traces
from calfkit_core.exceptions import ForbiddenTopicError
from calfkit_core.formats.topics import RUN_INDEX, SERVER_INBOX, SERVER_RECEIPTS
from harness import eventually, unique
from harness.brokers.transports import new_topic, values
from harness.control import fault_of, output_of, pending
from harness.served import Server

pytestmark = pytest.mark.xdist_group("kafka")

DOCS = Path(__file__).parents[2] / "docs"


def make_nodes():
    def add(a: int, b: int) -> int:
        return a + b

    def model(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else tool_call(tool.name, a=1, b=2)

    tool = agent_tool(add, name=unique("add"))
    return StatelessAgent(unique("clerk"), model_client=ScriptedModel(model), tools=[tool]), tool


def least_grants(agent, tool, *more_pages):
    """What the manual says that each user needs, once the topics exist."""
    grants = defaultdict(list)
    text = "".join((DOCS / page).read_text() for page in ("deployment.md", *more_pages))
    rows = re.findall(r"^\| (Agent|Tool|Caller|Server) \| (.+) \| (.+) \|$", text, re.M)
    for user, operations, resources in rows:
        kind = "group" if resources.startswith("The group") else "topic"
        names = re.findall("`(.+?)`", resources.replace("billing", agent).replace("refund", tool))
        grants[user.lower()] += product(operations.split(", "), [kind], names)
    return grants


@pytest.fixture
async def log_in(secure_broker):
    def connect(user=secure_broker.username, password=secure_broker.password, **options):
        security = SASLScram512(user, password, ssl_context=secure_broker.ssl_context())
        client = Client.connect(secure_broker.address, **{"security": security} | options)
        stack.push_async_callback(client.aclose)
        return client

    async with AsyncExitStack() as stack:
        yield connect


async def test_security_reaches_every_connection(secure_broker, log_in, monkeypatch, caplog):
    # With no context of its own, a connection trusts the system's certificates.
    monkeypatch.setenv("SSL_CERT_FILE", str(secure_broker.certificate))
    security = SASLScram256(secure_broker.username, secure_broker.password, use_ssl=True)
    client, (agent, tool) = log_in(security=security), make_nodes()
    worker, published = Worker(client, [agent, tool]), []

    @worker.after_startup
    async def publish(ctx):
        published.append(await ctx.broker.publish("hello", tool.publish_topic))

    async with worker:
        assert (await client.agent(agent.name).execute("Add.", timeout=60)).output == "3"
        assert agent.name in await client.mesh.get_agents()
        assert await client.approvals.list() == []
    assert published[0].topic == tool.publish_topic
    assert caplog.text == ""


@pytest.mark.parametrize("side", ["client", "worker"])
async def test_wrong_password_is_the_stated_reason_and_is_not_shown(log_in, caplog, side):
    password = unique("wrong")
    client = log_in(password=password)
    starting = client.agent("a").start("Hi.") if side == "client" else Worker(client).start()
    with pytest.raises(MeshUnavailableError, match="authentication failed") as raised:
        await starting
    assert password not in "".join(traceback.format_exception(raised.value)) + caplog.text


async def test_untrusted_certificate_is_the_stated_reason(secure_broker, log_in):
    client = log_in(security=SASLScram512("calf", secure_broker.password, use_ssl=True))
    with pytest.raises(MeshUnavailableError, match=r"certificate.*ssl_context"):
        await client.agent("a").start("Hi.")


async def test_worker_that_may_not_create_topics_names_them(log_in):
    agent, _ = make_nodes()
    with pytest.raises(MissingTopicsError, match="may not create") as raised:
        await Worker(log_in("guest"), [agent]).start()
    assert set(raised.value.topics) == set(topics_for_nodes([agent])) - set(RUN_INDEX)


async def test_idempotence_that_the_user_may_not_have_is_the_stated_reason(log_in):
    with pytest.raises(MeshUnavailableError, match="Grant Write"):
        await log_in("guest", enable_idempotence=True).mesh.get_agents()


async def test_inbox_that_may_not_be_deleted_is_warned_of(secure_broker, log_in, caplog):
    await secure_broker.allow("guest", [(op, "topic", "calf.inbox.*") for op in ("Read", "Create")])
    guest = log_in("guest")

    async def attached():
        with suppress(MissingTopicsError):  # The broker takes a moment to apply a grant.
            return await guest.attach("run")

    await eventually(attached)
    await guest.aclose()
    assert "would not delete 'calf.inbox." in caplog.text


async def test_least_grants_serve_runs_and_a_missing_one_is_named(secure_broker, log_in, caplog):
    agent, tool = make_nodes()
    await provision_topics(secure_broker.admin_address, topics_for_nodes([agent, tool]))
    grants = least_grants(agent.name, tool.name)
    group, inboxes = ("Read", "group", agent.name), ("Write", "topic", "calf.inbox.*")
    grants["agent"] = [grant for grant in grants["agent"] if grant not in (group, inboxes)]
    await asyncio.gather(*(secure_broker.allow(user, grants[user]) for user in grants))

    with pytest.raises(MeshUnavailableError, match=f"may not join.*{agent.name}"):
        await Worker(log_in("agent"), [agent]).start()
    await secure_broker.allow("agent", [group])

    desk, tools = (log_in(user, enable_idempotence=True) for user in ("agent", "tool"))
    caller = log_in("caller", enable_idempotence=True, inbox_topic="calf.inbox.web")
    clerk = caller.agent(agent.name)
    async with Worker(desk, [agent]), Worker(tools, [tool]):
        # An inbox that the worker may not see must not pass for one whose client has left.
        await clerk.send("Add.")
        [letter] = await eventually(
            lambda: read_dead_letters(connection_of(log_in()).transport), 60
        )
        assert letter.cause.report.error_type == FaultTypes.DELIVERY_FAILED
        assert "ACLs" in letter.cause.report.message
        await secure_broker.allow("agent", [inboxes])
        caplog.clear()
        assert (await clerk.execute("Add.", timeout=60)).output == "3"
    async with Worker(desk, [agent]), Worker(tools, [tool]):
        assert (await clerk.execute("Add.", timeout=60)).output == "3"
        assert caplog.text == ""
        assert (await clerk.execute("Add.", correlation_id="sum", timeout=60)).output == "3"
    [warning] = caplog.messages
    assert "Read and Write 'calf.conversations'" in warning


async def test_the_run_index_is_optional_and_shows_a_reader_no_text(secure_broker, log_in, caplog):
    agent, tool = make_nodes()
    await provision_topics(secure_broker.admin_address, topics_for_nodes([agent, tool]))
    grants = least_grants(agent.name, tool.name)
    await secure_broker.allow("old-agent", [g for g in grants["agent"] if g[2] != "calf.runs*"])
    caller, reader = log_in(), log_in("auditor")
    async with Worker(log_in("old-agent"), [agent]), Worker(caller, [tool]):
        for _ in range(3):
            assert (await caller.agent(agent.name).execute("Add.", timeout=60)).output == "3"
    assert caplog.text.count("cannot be listed or resumed") == 1
    assert await caller.runs.list(agent.name) == []

    async with Worker(caller, [agent, tool]):
        result = await caller.agent(agent.name).execute("Add.", timeout=60)
    with pytest.raises(MissingTopicsError, match="grant Read"):
        await reader.runs.list()
    await secure_broker.allow("auditor", [("Read", "topic", "calf.runs*")])

    async def traced(client):
        with suppress(MissingTopicsError):  # The broker takes a moment to apply a grant.
            return (await read_traces(connection_of(client), result.correlation_id)).traces

    for client, texts in (caller, ("Add.", "3", "3")), (reader, (None, None, None)):
        [trace] = await eventually(partial(traced, client))
        _, call, _ = trace.agents[0].steps
        assert (call.outcome, trace.prompt, call.text, trace.output) == ("success", *texts)


@pytest.mark.slow
async def test_a_server_serves_with_its_grants_and_workers_with_theirs(
    secure_broker, log_in, caplog
):
    agent, tool = make_nodes()
    await provision_topics(secure_broker.admin_address, topics_for_nodes([agent, tool]))
    grants, users = least_grants(agent.name, tool.name, "server.md"), ("agent", "tool", "server")
    await asyncio.gather(*(secure_broker.allow(f"web-{user}", grants[user]) for user in users))
    desk, tools, server = (log_in(f"web-{user}") for user in users)
    async with Worker(desk, [agent]), Worker(tools, [tool]), Server(server) as served:
        caplog.clear()
        await served.start("ada", "Add.", agent=agent.name, id="r1")
        assert [event async for event in served.events("ada", "r1")][-1]["output"] == "3"
        assert (await served.run_when("ada", "r1", "completed"))["output"] == "3"
        assert caplog.text == ""
        await (operator := log_in()).agent(agent.name).execute("Add.", timeout=60)

    await secure_broker.allow("caller", grants["caller"])
    caller = connection_of(log_in("caller")).transport
    await caller.start()
    for topic in SERVER_INBOX, SERVER_RECEIPTS, operator.inbox_topic:
        with pytest.raises(ForbiddenTopicError):
            await caller.offsets(TopicPartition(topic, 0))


def make_shop(space, keys):
    @agent_tool
    def refund(ctx: ToolContext) -> str:
        keys.append(ctx.idempotency_key)
        return space

    def model(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else tool_call("refund")

    options = {"tools": [refund], "permission": Interactive()}
    desk = StatelessAgent("desk", model_client=ScriptedModel(model), **options)
    desk.before_node(lambda ctx: keys.append(ctx.idempotency_key))
    return desk, refund


async def test_one_prefix_confines_a_namespace_that_shares_nothing(secure_broker, log_in, caplog):
    keys = {"staging": [], "production": []}
    for space in keys:
        grants = [("All", kind, f"{space}.*") for kind in ("topic", "group")]
        await secure_broker.allow(space, grants)
    staging = log_in("staging", namespace="staging")
    production = log_in("production", namespace="production", inbox_topic="web")

    async def is_granted():
        with suppress(MissingTopicsError):  # The broker takes a moment to apply a grant.
            return await production.attach("run")

    await eventually(is_granted)
    async with (
        Worker(staging, make_shop("staging", keys["staging"])),
        Worker(production, make_shop("production", keys["production"])),
    ):
        paid, stopped = [
            [await c.agent("desk").start("Pay.", correlation_id=run) for c in (staging, production)]
            for run in ("paid", "stopped")
        ]
        [foreign] = await pending(staging, run="paid")
        with pytest.raises(ApprovalNotPendingError):
            await production.approvals.resolve(foreign.id, Allow())
        await staging.cancel("stopped")
        assert (await fault_of(stopped[0])).error_type == FaultTypes.RUN_CANCELLED
        for approval in await pending(production, 2):
            await production.approvals.resolve(approval.id, Allow())
        assert [await output_of(each) for each in (paid[1], stopped[1])] == ["production"] * 2
        await staging.approvals.resolve(foreign.id, Allow())
        assert await output_of(paid[0]) == "staging"
    assert [len(set(seen)) for seen in keys.values()] == [3, 4]
    assert set(keys["staging"]).isdisjoint(keys["production"])
    assert caplog.text == ""

    misconfigured = log_in("staging", namespace="production")
    with pytest.raises(MissingTopicsError, match=r"production\.calf\."):
        await misconfigured.agent("desk").start("Pay.")


async def test_topic_that_may_not_be_read_holds_up_no_other_and_is_read_once_it_may(
    secure_broker, opened
):
    operator = await opened.connect(secure_broker.admin_address)
    barred, free = [TopicPartition(await new_topic(operator), 0) for _ in range(2)]
    grants = ("Describe", "topic", barred.topic), ("Read", "topic", free.topic)
    await secure_broker.allow("guest", grants)
    security = SASLScram512(
        "guest", secure_broker.password, ssl_context=secure_broker.ssl_context()
    )
    guest = await opened.connect(secure_broker.address, security=security)
    await operator.send(barred.topic, b"key", b"barred")
    _, seen = opened.read(guest, barred, free)

    await eventually(lambda: any(barred.topic in trouble.text for trouble in guest.troubles()))
    await operator.send(free.topic, b"key", b"free")
    await eventually(lambda: values(seen) == [b"free"])
    await secure_broker.allow("guest", [("Read", "topic", barred.topic)])
    await eventually(lambda: values(seen) == [b"free", b"barred"] and not guest.troubles())

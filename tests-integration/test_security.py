"""SCRAM over TLS, and ACLs, on Apache Kafka."""

import asyncio
import traceback
from contextlib import AsyncExitStack

import pytest
from faststream.security import SASLScram256, SASLScram512

from calfkit import Client, FaultTypes, StatelessAgent, Worker, agent_tool
from calfkit.exceptions import MeshUnavailableError, MissingTopicsError
from calfkit.provisioning import provision_topics, topics_for_nodes
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.deadletters import read_dead_letters
from harness import eventually, unique

pytestmark = pytest.mark.xdist_group("kafka")


def make_nodes():
    def add(a: int, b: int) -> int:
        return a + b

    def model(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else tool_call(tool.name, a=1, b=2)

    tool = agent_tool(add, name=unique("add"))
    return StatelessAgent(unique("clerk"), model_client=ScriptedModel(model), tools=[tool]), tool


def least_grants(agent, tool):
    """What each user needs once the topics exist. `docs/deployment.md` has the same list."""

    def of_worker(group, inputs, returns, journal, directory):
        return [
            ("Read", "group", group),
            *(("Read", "topic", t) for t in (inputs, returns, journal, "calf.cancellations")),
            *(("Write", "topic", t) for t in (returns, journal, "calf.cancellations", directory)),
            ("DescribeConfigs", "topic", journal),
            ("Write", "topic", "calf.deadletters"),
            ("Write", "topic", "calf.inbox.*"),
        ]

    agent_input, agent_returns = f"agent.{agent}.private.input", f"agent.{agent}.private.return"
    tool_input, tool_returns = f"tool.{tool}.input", f"tool.{tool}.private.return"
    return {
        "agent": [
            *of_worker(agent, agent_input, agent_returns, f"calf.journal.{agent}", "calf.agents"),
            ("Write", "topic", tool_input),
            ("Read", "topic", "calf.approvals"),
            ("Write", "topic", "calf.approvals"),
            ("Describe", "topic", "calf.capabilities"),
        ],
        "tool": [
            *of_worker(
                f"tool.{tool}",
                *(tool_input, tool_returns, f"calf.journal.tool.{tool}", "calf.capabilities"),
            ),
            ("Write", "topic", agent_returns),
            ("Write", "topic", f"tool.{tool}.output"),
            ("Describe", "topic", "calf.approvals"),
            ("Describe", "topic", "calf.agents"),
        ],
        "caller": [
            ("Write", "topic", agent_input),
            *((operation, "topic", "calf.inbox.*") for operation in ("Create", "Read", "Delete")),
        ],
    }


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
    assert set(raised.value.topics) == set(topics_for_nodes([agent]))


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

    clerk = log_in("caller").agent(agent.name)
    async with Worker(log_in("agent"), [agent]), Worker(log_in("tool"), [tool]):
        # An inbox that the worker may not see must not pass for one whose client has left.
        await clerk.send("Add.")
        [letter] = await eventually(lambda: read_dead_letters(log_in()._transport), 60)
        assert letter.cause.report.error_type == FaultTypes.DELIVERY_FAILED
        assert "ACLs" in letter.cause.report.message
        await secure_broker.allow("agent", [inboxes])
        caplog.clear()
        assert (await clerk.execute("Add.", timeout=60)).output == "3"
    async with Worker(log_in("agent"), [agent]), Worker(log_in("tool"), [tool]):
        assert (await clerk.execute("Add.", timeout=60)).output == "3"
    assert caplog.text == ""

import json
import re
import threading
from contextlib import AsyncExitStack
from pathlib import Path

import pytest

from calfkit import (
    Client,
    Interactive,
    ProvisioningConfig,
    Schedule,
    StatelessAgent,
    Worker,
    agent_tool,
    consumer,
)
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.client import connection_of
from harness import eventually, unique
from harness.ck import Shell

PROVISION = ProvisioningConfig(enabled=True)

pytestmark = pytest.mark.slow_on_tansu


@pytest.fixture
def operator(tmp_path, broker):
    return Shell(tmp_path, broker.address)


@pytest.fixture
async def serve(broker):
    async with AsyncExitStack() as stack:
        client = Client.connect(broker.address, provisioning=PROVISION)
        await stack.enter_async_context(client)

        async def start(*nodes):
            await stack.enter_async_context(Worker(client, nodes))
            return client

        yield start


async def listed(operator, command, **wanted):
    rows = json.loads((await operator.ck(command, "--json")).stdout)
    return [row for row in rows if wanted.items() <= row.items()]


async def test_ls_counts_replicas_and_unfinished_records(operator, serve):
    name, release = unique("slow"), threading.Event()
    agent = StatelessAgent(
        name, description="[b]\x1b[2J", model_client=ScriptedModel(lambda _: ".")
    )
    agent.before_node(lambda ctx: release.wait(120) and None)
    await serve(agent)
    client = await serve(agent)
    handles = [await client.agent(name).start("Hello") for _ in range(3)]
    try:
        table = (await operator.ck("ls")).stdout.splitlines()
    finally:
        release.set()
    assert table[0].split() == ["NAME", "KIND", "REPLICAS", "LAG", "DESCRIPTION"]
    assert [name, "agent", "2", "3", r"[b]\x1b[2J"] in map(str.split, table)
    for handle in handles:
        await handle.result(timeout=60)
    await eventually(lambda: listed(operator, "ls", name=name, lag=0), 90)


async def test_ls_shows_the_next_tick_of_a_schedule_that_fires(operator, broker):
    namespace = operator.env["CALFKIT_NAMESPACE"] = unique("shop")
    model = ScriptedModel(lambda _: "Done.")
    nodes = [
        StatelessAgent("desk", model_client=model),
        Schedule("often", agent="desk", prompt="Look.", every=0.2),
        Schedule("leap", agent="desk", prompt="Leap.", cron="0 8 29 2 *", timezone="Asia/Tokyo"),
    ]
    async with Client.connect(broker.address, namespace=namespace) as client, Worker(client, nodes):
        await eventually(lambda: len(model.requests) > 1, 90)
        head, *rows = (await operator.ck("ls")).stdout.splitlines()
    assert "NEXT TICK" in head
    assert re.match(r"leap +schedule +1 .* \d{4}-02-28T23:00:00Z  Prompts desk at 0 8 29", rows[1])


async def test_ls_lists_the_nodes_that_are_called_but_not_served(operator, broker):
    namespace = operator.env["CALFKIT_NAMESPACE"] = unique("shop")
    renamed = agent_tool(lambda: "paid", name="pay")
    clerk = StatelessAgent(
        "clerk", model_client=ScriptedModel(lambda _: tool_call("pay")), tools=[renamed]
    )
    stopped, retired = (
        StatelessAgent(name, model_client=ScriptedModel(lambda _: "."))
        for name in ("stopped", "retired")
    )
    async with Client.connect(broker.address, namespace=namespace) as client:
        async with Worker(client, [stopped, retired], group_id="of-its-own"):
            for name in "stopped", "retired":
                await client.agent(name).execute("Hello", timeout=60)
        async with Worker(client, [clerk]):
            for name in "stopped", "clerk", "clerk":
                await client.agent(name).send("Hello")
            await eventually(lambda: listed(operator, "ls", name="pay", lag=2), 90)
            table = (await operator.ck("ls")).stdout.splitlines()[1:]
    assert table[0].split()[:3] == ["clerk", "agent", "1"]
    assert [row.split()[:7] for row in table[1:]] == [
        ["stopped", "agent", "0", "1", "No", "worker", "serves"],
        ["pay", "tool", "0", "2", "No", "worker", "serves"],
    ]


async def test_approval_is_listed_whole_and_settled_once(operator, serve):
    name, memo = unique("clerk"), "\x1b[2J" + "long " * 100 + "end"
    pay = agent_tool(lambda memo: "paid", name=unique("pay"))
    model = ScriptedModel([tool_call(pay.name, memo=memo), lambda r: r.messages[-1].content])
    clerk = StatelessAgent(name, model_client=model, tools=[pay], permission=Interactive())
    client = await serve(clerk, pay)
    handle = await client.agent(name).start("Pay")
    [row] = await eventually(lambda: listed(operator, "approvals", agent=name), 90)
    assert (row["correlation_id"], row["detail"]["args"]) == (handle.correlation_id, {"memo": memo})
    table = (await operator.ck("approvals", "list")).stdout
    assert f"{pay.name}(memo={json.dumps(memo)})" in table

    await operator.ck("approvals", "deny", row["id"], "--reason", "Not today.")
    assert "Not today." in (await handle.result(timeout=60)).output
    assert "not pending" in (await operator.ck("approvals", "allow", row["id"], status=1)).stderr


async def test_approval_is_edited_and_traced(operator, serve):
    name, pay = unique("clerk"), agent_tool(lambda euros: f"paid {euros}", name=unique("pay"))
    model = ScriptedModel([tool_call(pay.name, euros=800), lambda r: r.messages[-1].content])
    clerk = StatelessAgent(name, model_client=model, tools=[pay], permission=Interactive())
    handle = await (await serve(clerk, pay)).agent(name).start("Pay")
    [row] = await eventually(lambda: listed(operator, "approvals", agent=name), 90)
    assert row["requested_at"].endswith("+00:00")

    allow = "approvals", "allow", row["id"], "--by", "ada", "--args"
    assert "JSON object" in (await operator.ck(*allow, "euros=80", status=2)).stderr
    await operator.ck(*allow, '{"euros": 80}')
    assert (await handle.result(timeout=60)).output.endswith("paid 80")
    trace = (await operator.ck("trace", handle.correlation_id)).stdout
    assert f"{pay.name}(euros=800)" in trace
    assert "allowed by ada after" in trace
    assert f"UTC, as {pay.name}(euros=80)" in trace


async def test_dead_letter_is_listed_and_replayed(operator, serve):
    name, topic, seen = unique("ledger"), unique("results"), []

    @consumer(name=name, subscribe_topics=topic)
    def ledger(ctx):
        seen.append(ctx.output)
        if len(seen) == 1:
            raise OSError("disk [/full] \x1b[2J")

    agent = StatelessAgent(unique("agent"), publish_topic=topic, model_client=ScriptedModel("42"))
    client = await serve(ledger, agent)
    await client.agent(agent.name).execute("Hello", timeout=60)
    [letter] = await eventually(lambda: listed(operator, "deadletters", node=name), 90)
    assert letter["replayable"] and letter["origin"]["topic"] == topic
    assert r"OSError: disk [/full] \x1b[2J" in (await operator.ck("deadletters")).stdout

    refused = await operator.ck("deadletters", "replay", letter["id"], 10**9, status=1)
    assert refused.stdout == "" and "no dead letter 1000000000" in refused.stderr
    await operator.ck("deadletters", "replay", letter["id"])
    await eventually(lambda: seen == ["42", "42"])


async def test_large_dead_letter_is_shown_whole(operator, serve):
    name, topic, answer = unique("ledger"), unique("results"), "42 " * 700_000

    @consumer(name=name, subscribe_topics=topic)
    def ledger(ctx):
        raise OSError("The disk is full.")

    agent = StatelessAgent(unique("agent"), publish_topic=topic, model_client=ScriptedModel(answer))
    client = await serve(ledger, agent)
    await client.agent(agent.name).execute("Hello", timeout=60)
    [letter] = await eventually(lambda: listed(operator, "deadletters", node=name), 90)
    assert letter["value"].count("42 ") >= 699_999


async def test_topics_are_created_as_they_are_listed(operator):
    name = unique("node")
    operator.write(
        "app.py",
        f"""
        from calfkit import Client, NodeDef, ProvisioningConfig
        node = NodeDef(node_id="{name}", subscribe_topics="{name}.public")
        client = Client.connect(provisioning=ProvisioningConfig(num_partitions=2))
        """,
    )
    operator.env["CALFKIT_CLIENT"] = "app:client"
    rows = {row["topic"]: row for row in operator.json("topics", "app:node")}
    journal = f"calf.journal.{name}"
    assert rows[journal]["settings"]["cleanup.policy"] == "compact"
    assert f"Created {journal}" in operator.run("topics", "provision", "app:node").stdout
    async with Client.connect(operator.address) as client:
        await connection_of(client).transport.start()
        found = await connection_of(client).transport.describe(list(rows))
        configs = await connection_of(client).transport.configs(journal)
    assert found.keys() == rows.keys()
    assert found[journal].partitions == found[f"{name}.public"].partitions == 2
    assert rows[journal]["settings"].items() <= configs.items()


@pytest.mark.xdist_group("kafka")
@pytest.mark.slow
async def test_secured_cluster_is_reached_through_the_named_client(
    tmp_path, secure_broker, processes
):
    shell = Shell(tmp_path, secure_broker.address)
    shell.write(
        "prod.py",
        f"""
        import os, ssl
        from faststream.security import SASLScram512
        from calfkit import Client, NodeDef

        def client():
            tls = ssl.create_default_context(cafile="{secure_broker.certificate}")
            security = SASLScram512("{secure_broker.username}", os.environ["PASSWORD"], tls)
            return Client.connect(security=security, deps_factory=lambda: {{"tenant": "acme"}})

        class Tenant(NodeDef):
            async def run(self, ctx):
                return ctx.deps["tenant"]

        node = Tenant(node_id="tenant", subscribe_topics="tenant.public")
        """,
    )
    shell.write(".env", f"CALFKIT_CLIENT=prod:client\nPASSWORD={secure_broker.password}")
    assert "add --provision" in shell.refuses("run", "prod:node")
    worker = shell.spawn(processes, "run", "prod:node", "--provision", "--enable-idempotence")
    await worker.wait_for("Serving")
    assert shell.run("call", "tenant", "Hello").stdout == "acme\n"
    [node] = shell.json("ls")
    assert node["name"] == "tenant" and node["lag"] is not None
    line = shell.refuses("ls", env={"PASSWORD": "wrong-horse"})
    assert "authentication failed" in line and "horse" not in line


@pytest.mark.xdist_group("kafka")
@pytest.mark.slow
async def test_manuals_grants_confine_ck_to_a_namespace(tmp_path, secure_broker, processes):
    page = (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    for operations, groups, name in re.findall(r"\| Staging \| (.+) \| (The groups )?`(.+)`", page):
        kind = "group" if groups else "topic"
        await secure_broker.allow("guest", [(op, kind, name) for op in operations.split(", ")])
    shell = Shell(tmp_path, secure_broker.address)
    shell.env["CALFKIT_CLIENT"] = "app:client"
    shell.write(
        "app.py",
        f"""
        import ssl
        from faststream.security import SASLScram512
        from calfkit import Agent, Client
        from calfkit.testing import ScriptedModel

        tls = ssl.create_default_context(cafile="{secure_broker.certificate}")
        client = Client.connect(security=SASLScram512("guest", "{secure_broker.password}", tls))
        desk = Agent("desk", model_client=ScriptedModel("Hello."))
        """,
    )
    worker = shell.spawn(processes, "--namespace", "staging", "run", "app:desk")
    await worker.wait_for(f"Serving desk on {shell.address} in the namespace staging.")
    assert shell.run("call", "desk", "Hi", "--namespace", "staging").stdout == "Hello.\n"
    [node] = shell.json("ls", "--namespace", "staging")
    assert node["name"] == "desk" and node["lag"] is not None
    assert shell.run("topics", "prune", "--namespace", "staging").stdout == "0 topics deleted.\n"
    for command in "ls", "approvals", "deadletters":  # What is hidden must not pass for empty.
        line = shell.refuses(command, "--namespace", "production")
        assert "'production.calf." in line and "ACLs" in line
    assert await worker.stop() == 0 and len(worker.output.splitlines()) == 1

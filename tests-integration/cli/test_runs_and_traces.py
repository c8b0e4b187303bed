import asyncio
import re
import runpy

import pytest

from calfkit import (
    Agent,
    Client,
    Deny,
    Handoff,
    NodeFaultError,
    ProvisioningConfig,
    Retry,
    Worker,
    agent_tool,
)
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters
from calfkit_core.formats.topics import RUN_INDEX
from harness import eventually, unique
from harness.control import fault_of, pending, produce, results_in

pytestmark = pytest.mark.xdist_group("cli")


def shape_of(drawn):
    return [found[1] for found in re.finditer(r"(?m)^ +\d+\.\d\d s  ([^(:,\n]*)", drawn)]


@pytest.fixture
async def own_mesh(desk):
    """A client, and the flags that bring `ck` to it."""
    namespace, provisioning = unique("runs"), ProvisioningConfig(enabled=True, num_partitions=2)
    async with Client.connect(
        desk.address, namespace=namespace, provisioning=provisioning
    ) as client:
        yield client, ("--namespace", namespace)


async def test_trace_is_whole_after_its_client_and_inbox_have_gone(desk):
    async with Client.connect(desk.address) as client:
        result = await client.agent("triage").execute("consult look it up")
    drawn = desk.run("trace", result.correlation_id)
    heading, prompt, *_, output = drawn.stdout.splitlines()
    usage = result.usage
    assert f"4 model turns, {usage.input_tokens} tokens in, {usage.output_tokens} out, $" in heading
    assert shape_of(drawn.stdout) == [
        "└─ triage",
        "   ├─ model turn 1",
        "   ├─ message_agent",
        "   │  └─ billing",
        "   │     ├─ model turn 1",
        "   │     ├─ lookup",
        "   │     └─ model turn 2",
        "   └─ model turn 2",
    ]
    assert (prompt, output) == ("Prompt: consult look it up", f"Output: {result.output}")
    assert re.search(r'lookup\(text="A-2"\) returned in \d+\.\d\d s: found A-2', drawn.stdout)
    assert drawn.stderr == ""

    [triage] = desk.json("trace", result.correlation_id)["steps"]
    first, consult, second = triage["steps"]
    turns = [first, second, *(s for s in consult["steps"][0]["steps"] if s["kind"] == "turn")]
    assert sum(turn["usage"]["input_tokens"] for turn in turns) == usage.input_tokens
    assert first["usage"]["cost_usd"] > 0 and consult["args"]["message"] == "look it up"


async def test_trace_follows_a_handoff_to_an_agent_that_answers_at_once(desk):
    inbox, run = unique("inbox"), "ticket 7"
    async with Client.connect(desk.address, inbox_topic=inbox) as client:
        result = await client.agent("triage").execute("transfer", correlation_id=run)
    traced = desk.json("trace", run)
    first, second = traced["steps"]
    assert (first["name"], second["name"], traced["outcome"]) == ("triage", "billing", "completed")
    handoff = first["steps"][-1]
    assert (handoff["kind"], handoff["name"]) == ("handoff", "billing")
    assert (handoff["text"], traced["output"]) == ("a billing matter", result.output)


async def test_trace_shows_a_call_that_waits_for_a_person_and_then_its_denial(desk):
    async with Client.connect(desk.address) as client:
        handle = await client.agent("triage").start("refund")
        [approval] = await pending(client, run=(run := handle.correlation_id))
        drawn = desk.run("trace", run).stdout
        assert "refund(amount=40) no result" in drawn and approval.id in drawn
        assert drawn.endswith("Waiting for: approval of refund\n")
        await client.approvals.resolve(approval.id, Deny("Too much."))
        await handle.result(timeout=60)
    assert re.search(r"refund\(amount=40\) denied in .*: Too much", desk.run("trace", run).stdout)


DEPOT = """
    import asyncio
    import os

    from calfkit import Agent, agent_tool
    from calfkit.testing import ScriptedModel, tool_call

    async def unless_doomed(place, answer):
        if os.environ.get("DOOMED"):
            print(f"Stuck in {place}.", flush=True)
            await asyncio.Event().wait()
        return answer

    @agent_tool
    async def ship(by: str) -> str:
        return await unless_doomed("the tool", "gone") if by == "rail" else "gone"

    async def respond(request):
        by = request.messages[0].content
        if request.messages[-1].role != "tool":
            return tool_call("ship", by=by)
        return await unless_doomed("the model", "Sent.") if by == "road" else "Sent."

    nodes = [Agent("depot", model_client=ScriptedModel(respond), tools=[ship]), ship]
"""


@pytest.mark.slow
async def test_trace_is_whole_after_its_worker_was_killed(desk, own_mesh, processes):
    client, there = own_mesh
    program = desk.write("depot.py", DEPOT)
    doomed = desk.spawn(
        processes, "run", "depot:nodes", "--max-workers", "2", *there, env={"DOOMED": "1"}
    )
    await doomed.wait_for("Serving")
    road = await client.agent("depot").start("road", correlation_id="road")
    await doomed.wait_for("Stuck in the model.")
    rail = await client.agent("depot").start("rail", correlation_id="rail")
    await doomed.wait_for("Stuck in the tool.")
    doomed.kill()
    async with Worker(client, runpy.run_path(str(program))["nodes"], max_workers=2):
        results = [await handle.result(timeout=60) for handle in (road, rail)]

    for result, repeated in zip(results, ["model turn 2", "ship"], strict=True):
        run, usage = result.correlation_id, result.usage
        drawn = desk.run("trace", run, *there).stdout
        heading, prompt, _, *steps, output = drawn.splitlines()
        assert shape_of(drawn) == [
            "└─ depot",
            "   ├─ model turn 1",
            "   ├─ ship",
            "   └─ model turn 2",
        ]
        assert "completed" in heading and f"2 model turns, {usage.input_tokens} tokens" in heading
        assert (prompt, output) == (f"Prompt: {run}", "Output: Sent.")
        assert re.search(rf'ship\(by="{run}"\) returned in .*: gone', steps[1])
        assert any(repeated in step and "attempt 2" in step for step in steps)


async def test_triggered_runs_are_listed_resumed_in_bulk_and_traced(desk, own_mesh):
    client, there = own_mesh
    outage, shipped = [True], []

    @agent_tool(retry=Retry(attempts=2, first_delay=0.01))
    async def ship(order: str) -> str:
        if outage and order != "A-0":
            raise NodeFaultError("carrier.down", message="No \x1b[2J van.", retryable=True)
        shipped.append(order)
        return "shipped"

    def respond(request):
        order = request.messages[0].content.split()[-1]
        return f"Sent {order}." if results_in(request) else tool_call("ship", order=order)

    options = {"subscribe_topics": unique("orders"), "prompt_from": lambda r: f"Ship {r.text()}"}
    agent = Agent("depot", model_client=ScriptedModel(respond), tools=[ship], **options)

    async def count_is(status, count):
        return len(await client.runs.list(status=status)) == count

    async with Worker(client, [agent, ship]):
        for order in b"A-0", b"A-1", b"A-2":
            await produce(client, options["subscribe_topics"], order)
        await eventually(lambda: count_is("failed", 2))
        await eventually(lambda: count_is("completed", 1))
        listed = await desk.ck("runs", "--status", "failed", "--since", "1h", *there)
        _, row, _ = listed.stdout.splitlines()
        assert re.search(r" depot +failed .* carrier\.down: No \\x1b\[2J van\.$", row)

        outage.clear()
        resumed = await desk.ck("runs", "resume", "--agent", "depot", *there)
        assert resumed.stderr == "2 failed runs to resume.\n"
        assert resumed.stdout.count("Resumed") == 2
        await eventually(lambda: count_is("completed", 3))
    assert sorted(shipped) == ["A-0", "A-1", "A-2"]

    run = row.split()[0]
    drawn = desk.run("trace", run, *there).stdout
    assert shape_of(drawn) == [
        "└─ depot",
        "   ├─ model turn 1",
        "   ├─ ship",
        "   │  └─ attempt 1 failed",
        "   ├─ failed with carrier.down",
        "   ├─ resumed",
        "   └─ model turn 2",
    ]
    order = re.search(r"Prompt: Ship (A-\d)\n", drawn)[1]
    assert "on attempt 3: shipped" in drawn and drawn.endswith(f"Output: Sent {order}.\n")
    assert [each["status"] for each in desk.json("runs", *there)] == ["completed"] * 3
    assert "It has completed" in desk.refuses("runs", "resume", run, *there)


@pytest.mark.slow
async def test_a_run_that_is_not_in_the_index_is_drawn_from_its_inbox(desk, own_mesh):
    client, there = own_mesh
    agent = Agent("desk", model_client=ScriptedModel([tool_call("unknown"), KeyError("bug")]))
    async with Worker(client, [agent]):
        await fault_of(await client.agent("desk").start("Go.", correlation_id="run"))
    assert desk.run("trace", "run", *there).stderr.endswith(
        f"ck runs resume run {' '.join(there)}\n"
    )
    for topic in RUN_INDEX:
        await connection_of(client).transport.delete(topic)
    assert "--inbox" in desk.refuses("trace", "run", *there)
    drawn = desk.run("trace", "run", "--inbox", client.inbox_topic, *there).stdout
    assert shape_of(drawn) == ["└─ desk", "   └─ unknown"] and "KeyError: 'bug'" in drawn


@pytest.mark.parametrize(
    ("args", "advice"),
    [
        (["--status", "done"], "running, waiting, completed, failed, cancelled"),
        (["--since", "yesterday"], "as in 30m"),
        (["resume"], "either the ids of runs, or filters"),
        (["resume", "--status", "running"], "Only failed runs"),
    ],
)
def test_bad_filters_are_refused_before_any_broker_is_asked(shell, args, advice):
    assert advice in shell.refuses("runs", *args, status=2)


@pytest.mark.slow
async def test_no_command_shows_the_text_of_an_erased_conversation(desk, own_mesh):
    client, flags = own_mesh

    @agent_tool
    async def pay(account: str) -> str:
        raise ValueError(f"No such account: {account}")

    script = [tool_call("handoff_to_agent", name="bank", message="IBAN-4711")]
    agents = [
        Agent("front", model_client=ScriptedModel(script), peers=[Handoff("bank")]),
        Agent(
            "bank", model_client=ScriptedModel([tool_call("pay", account="IBAN-4711")]), tools=[pay]
        ),
    ]

    async def shown(run):
        commands = ("trace", run), ("trace", run, "--json"), ("runs", "list", "--json")
        done = [await asyncio.to_thread(desk.run, *words, *flags) for words in commands]
        letters = await asyncio.to_thread(desk.run, "deadletters", "--json", *flags)
        return [each.stdout for each in (*done, letters)]

    # Its fault becomes a dead letter, since the client has left by then.
    provisioning = connection_of(client).settings.provisioning
    async with Client.connect(
        desk.address, namespace=flags[1], provisioning=provisioning
    ) as leaver:
        run = (await leaver.agent("front").conversation("ada").send("IBAN-4711")).correlation_id
    async with Worker(client, [*agents, pay]):
        await eventually(lambda: read_dead_letters(connection_of(client).transport))
        before = await shown(run)
        await client.agent("front").conversation("ada").erase(timeout=60)
        after = await shown(run)
    assert all("IBAN-4711" in text for text in before)
    assert not any("IBAN-4711" in text for text in after)
    assert "   └─ hands off to bank" in shape_of(after[0])

"""Backends as nodes of the mesh."""

import asyncio
import os
import shlex
import sys
from pathlib import Path
from typing import get_args

import pytest
from acp.schema import StopReason

from calfkit import (
    AllowAll,
    BackendAgent,
    Budget,
    Client,
    FaultTypes,
    Handoff,
    Interactive,
    Messaging,
    NodeFaultError,
    Pricing,
    StatelessAgent,
    ToolCallEvent,
    ToolResultEvent,
    Worker,
)
from calfkit.backends import AcpBackend, CodexBackend, ModelBackend
from calfkit.events import Allow, Deny, Message, ToolCallSpec, Usage
from calfkit.testing import MemoryMesh
from calfkit_client.client import connection_of
from harness import eventually, unique
from harness.nodes.acp_agent import acp_command, has_ended
from harness.provider import API_KEY, BAD_KEY, TOO_LONG, Failure, Gate, Reply, call

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "coding_agent.py"
COUNTED = ["respond", {"usage": {"inputTokens": 70, "outputTokens": 30, "totalTokens": 100}}]

pytestmark = pytest.mark.slow_on_tansu


@pytest.fixture
def coder(tmp_path):
    def make(*turns, name="coder", permission=None, **extras):
        backend = AcpBackend(acp_command(*turns), permission=permission or AllowAll(), cwd=tmp_path)
        return BackendAgent(name, backend=backend, description="Writes code.", **extras)

    return make


@pytest.fixture
def writer(provider):
    return BackendAgent("writer", backend=ModelBackend(provider.client("anthropic")))


async def fault_of(outcome):
    with pytest.raises(NodeFaultError) as caught:
        await outcome
    return caught.value.report


async def test_coding_agent_is_discovered_and_called(coder):
    async with MemoryMesh(coder(["You said {prompt}", COUNTED])) as client:
        assert (await client.mesh.get_agents())["coder"].description == "Writes code."
        result = await client.agent("coder").execute("hello")
    assert (result.output, result.usage) == ("You said hello", Usage(70, 30, 100))


async def test_runs_share_no_conversation_unless_the_caller_passes_one(coder):
    async with MemoryMesh(coder(["{heard}"])) as client:
        ask = client.agent("coder").execute
        one, two = await asyncio.gather(ask("one"), ask("two"))
        assert (one.output, two.output) == ("one", "two")
        three = await ask("three", message_history=one.message_history)
    assert three.output == "[user] one\n\n[you] one\n\n[user] three"


async def test_coding_agent_is_told_of_earlier_tool_calls_and_instructions(coder):
    earlier = [
        Message("user", "Find order 7."),
        Message("assistant", tool_calls=(ToolCallSpec("c1", "lookup", {"order": 7}),)),
        Message("tool", "Shipped.", tool_call_id="c1"),
    ]
    async with MemoryMesh(coder(["{prompt}"])) as client:
        result = await client.agent("coder").execute(
            "Why?", message_history=earlier, temp_instructions="Be brief."
        )
    assert result.output.split("\n\n") == [
        "[instructions] Be brief.",
        "[user] Find order 7.",
        '[you called lookup] {"order":7}',
        "[result] Shipped.",
        "[user] Why?",
    ]


async def test_model_backend_gets_the_conversation_as_messages(writer, provider):
    provider.script = ["Hello, Ada."]
    earlier = [Message("user", "I am Ada."), Message("assistant", "Noted.")]
    async with MemoryMesh(writer) as client:
        result = await client.agent("writer").execute(
            "Greet me.", message_history=earlier, temp_instructions="Be brief."
        )
    [request] = provider.requests
    assert [said.text for said in request.messages] == ["I am Ada.", "Noted.", "Greet me."]
    assert request.system.endswith("Be brief.")
    assert result.output == "Hello, Ada."


async def test_agent_consults_a_coding_agent_and_pays_for_both(coder, provider):
    provider.script = [call("message_agent", name="coder", message="Fix it."), "It is fixed."]
    lead = StatelessAgent("lead", model_client=provider.client(), peers=[Messaging(discover=True)])
    async with MemoryMesh(lead, coder(["Did: {prompt}", COUNTED])) as client:
        result = await client.agent("lead").execute("A private remark.")
    assert "Writes code." in provider.requests[0].tools["message_agent"]["description"]
    [reply] = provider.requests[1].results
    assert "Fix it." in reply
    assert "private" not in reply
    assert (result.output, result.usage) == ("It is fixed.", Usage(90, 40, 130))


async def test_coding_agent_takes_over_with_the_conversation(coder, provider):
    provider.script = [call("handoff_to_agent", name="coder", message="This needs code.")]
    lead = StatelessAgent("lead", model_client=provider.client(), peers=[Handoff("coder")])
    async with MemoryMesh(lead, coder(["{prompt}"])) as client:
        result = await client.agent("lead").execute("Refunds round down.")
    assert result.emitter_node_id == "coder"
    assert "Refunds round down." in result.output
    assert "This needs code." in result.output


async def test_person_allows_one_call_and_denies_another(coder, tmp_path):
    node = coder([["write", "a"], ["write", "b"], "Done."], permission=Interactive())
    async with MemoryMesh(node) as client:
        handle = await client.agent("coder").start("Go")
        for path, decision in ("a", Allow()), ("b", Deny("Not that one.")):
            [pending] = await eventually(client.approvals.list)
            assert (pending.agent, pending.correlation_id) == ("coder", handle.correlation_id)
            assert pending.request.detail["args"] == {"path": path}
            await client.approvals.resolve(pending.id, decision)
        events = [event async for event in handle.stream()]
        assert await client.approvals.list() == []
    assert [e.args["path"] for e in events if isinstance(e, ToolCallEvent)] == ["a", "b"]
    assert [(e.outcome, e.parts[0].text) for e in events if isinstance(e, ToolResultEvent)] == [
        ("success", "completed"),
        ("denied", "Not that one."),
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


async def test_approval_of_a_step_under_way_outlives_its_table(coder, tmp_path):
    async with MemoryMesh(coder([["write", "a"], "Done."], permission=Interactive())) as client:
        handle = await client.agent("coder").start("Go")
        [before] = await eventually(client.approvals.list)
        connection_of(client).broker.broker.delete("calf.approvals")
        assert await eventually(client.approvals.list) == [before]
        await client.approvals.resolve(before.id, Allow())
        await handle.result(timeout=60)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


async def test_unanswered_approval_is_denied_at_its_timeout(coder):
    node = coder([["write", "a"], "{answer}"], permission=Interactive(timeout=0.05))
    async with MemoryMesh(node) as client:
        assert (await client.agent("coder").execute("Go")).output == "cancelled"
        assert await client.approvals.list() == []


@pytest.mark.parametrize("step", [["hang"], ["write", "a"]], ids=["working", "asking"])
async def test_cancelling_the_run_ends_the_process_tree(coder, step):
    async with MemoryMesh(coder([["spawn"], step], permission=Interactive())) as client:
        handle = await client.agent("coder").start("Go", progress=True)
        pids = await anext(handle.text())
        if step[0] == "write":
            await eventually(client.approvals.list)
        await handle.cancel()
        assert (await fault_of(handle.result())).error_type == FaultTypes.RUN_CANCELLED
        await eventually(lambda: all(map(has_ended, pids.split())))
        assert await client.approvals.list() == []


async def test_text_reaches_the_caller_before_the_turn_ends(writer, provider):
    midway = Gate()
    provider.script = [Reply("First the rest.", pause=midway)]
    async with MemoryMesh(writer) as client:
        text = (await client.agent("writer").start("Go", progress=True)).text()
        assert await anext(text) == "First"
        midway.open()
        assert "".join([piece async for piece in text]) == " the rest."


async def test_text_that_a_seam_replaces_never_reaches_the_caller(coder):
    node = coder(["The secret."], after_node=lambda ctx, output: "Withheld.")
    async with MemoryMesh(node) as client:
        handle = await client.agent("coder").start("Go", progress=True)
        assert "".join([piece async for piece in handle.text()]) == "Withheld."
        assert "secret" not in (await handle.result()).message_history.to_json()


@pytest.mark.parametrize(
    ("turn", "error_type", "retryable"),
    [
        (Failure(429), FaultTypes.EXCEPTION, True),
        (Reply("It was", drop=True), FaultTypes.EXCEPTION, True),
        (BAD_KEY, FaultTypes.EXCEPTION, False),
        (TOO_LONG, FaultTypes.MODEL_CONTEXT_WINDOW_EXCEEDED, False),
    ],
)
async def test_model_failure_is_a_typed_fault(writer, provider, turn, error_type, retryable):
    provider.script = lambda request: turn
    async with MemoryMesh(writer) as client:
        report = await fault_of(client.agent("writer").execute("Go"))
    assert (report.error_type, report.retryable) == (error_type, retryable)
    assert API_KEY not in report.model_dump_json()


async def test_death_of_the_coding_agent_is_a_fault_that_invites_no_retry(coder):
    async with MemoryMesh(coder([["stderr", "Out of memory."], ["exit", 3]])) as client:
        report = await fault_of(client.agent("coder").execute("Go"))
    assert ("Out of memory." in report.message, report.retryable) == (True, False)


@pytest.mark.parametrize("reason", sorted(set(get_args(StopReason)) - {"end_turn"}))
async def test_turn_that_stops_early_is_a_fault_with_its_text(coder, reason):
    error_type = {
        "refusal": FaultTypes.MODEL_REFUSED,
        "max_tokens": FaultTypes.MODEL_OUTPUT_CUT_OFF,
        "max_turn_requests": FaultTypes.MODEL_OUTPUT_CUT_OFF,
        "cancelled": FaultTypes.EXCEPTION,
    }[reason]
    async with MemoryMesh(coder(["I would", ["respond", {"stopReason": reason}]])) as client:
        report = await fault_of(client.agent("coder").execute("Go"))
    assert (report.error_type, report.retryable) == (error_type, False)
    assert report.details == {"reason": reason, "text": "I would"}
    assert repr(reason) in report.message


async def test_missing_program_reaches_the_caller_with_its_install_command(tmp_path):
    backend = CodexBackend(permission=AllowAll(), env={"PATH": str(tmp_path)})
    async with MemoryMesh(BackendAgent("coder", backend=backend)) as client:
        report = await fault_of(client.agent("coder").execute("Go"))
    assert "npm install" in report.message


async def test_coding_agents_tokens_count_against_the_callers_budget(coder, provider):
    provider.script = lambda request: call("message_agent", name="coder", message="Again.")
    lead = StatelessAgent("lead", model_client=provider.client(), peers=[Messaging("coder")])
    async with MemoryMesh(lead, coder(["Done.", COUNTED])) as client:
        report = await fault_of(client.agent("lead").execute("Go", budget=Budget(max_tokens=100)))
    assert report.find(FaultTypes.BUDGET_EXCEEDED)
    assert len(provider.requests) == 1


async def test_tokens_are_priced_and_a_spent_budget_starts_no_turn(provider):
    provider.script = [call("handoff_to_agent", name="writer", message="Yours.")] * 2
    provider.script.insert(1, "Written.")
    pricing = Pricing(input_per_million=1e6, output_per_million=2e6)
    writer = BackendAgent("writer", backend=ModelBackend(provider.client()), pricing=pricing)
    lead = StatelessAgent(
        "lead", model_client=provider.client(), peers=[Handoff("writer")], pricing=pricing
    )
    async with MemoryMesh(lead, writer) as client:
        assert (await client.agent("lead").execute("Go")).usage == Usage(20, 10, 30, 40.0)
        report = await fault_of(client.agent("lead").execute("Go", budget=Budget(max_cost_usd=20)))
    assert (report.error_type, report.origin_node_id) == (FaultTypes.BUDGET_EXCEEDED, "writer")
    assert len(provider.requests) == 3


async def test_consult_approval_handoff_and_cancel_on_a_real_broker(
    broker, coder, provider, tmp_path
):
    name, stuck = unique("coder"), unique("stuck")
    provider.script = [
        call("message_agent", name=name, message="Draft it."),
        call("handoff_to_agent", name=name, message="Finish it."),
    ]
    peers = [Messaging(name), Handoff(name)]
    nodes = [
        lead := StatelessAgent(unique("lead"), model_client=provider.client(), peers=peers),
        coder([["write", "a"], "{answer}", COUNTED], name=name, permission=Interactive()),
        coder([["spawn"], ["hang"]], name=stuck),
    ]

    async def pending():
        return [p for p in await client.approvals.list() if p.agent == name and p.id not in seen]

    async with Client.connect(broker.address) as client, Worker(client, nodes):
        assert (await client.mesh.get_agents())[name].description == "Writes code."
        handle, seen = await client.agent(lead.node_id).start("Go"), set()
        for decision in Deny("Not yet."), Allow():
            [asked] = await eventually(pending, timeout=60)
            assert not (tmp_path / "a").exists()
            seen.add(asked.id)
            await client.approvals.resolve(asked.id, decision)
        result = await handle.result(timeout=60)
        assert (result.emitter_node_id, result.output) == (name, "allow_once")
        assert provider.requests[1].results == ["cancelled"]
        assert result.usage == Usage(160, 70, 230)
        assert (tmp_path / "a").exists()

        handle = await client.agent(stuck).start("Go", progress=True)
        pids = await anext(handle.text())
        await handle.cancel()
        assert (await fault_of(handle.result(timeout=60))).error_type == FaultTypes.RUN_CANCELLED
        await eventually(lambda: all(map(has_ended, pids.split())))


WORKER = """
import asyncio, sys
from calfkit import AllowAll, BackendAgent, Client, Worker
from calfkit.backends import AcpBackend

async def main(address, name, folder, *command):
    backend = AcpBackend(command, permission=AllowAll(), cwd=folder)
    nodes, quick = [BackendAgent(name, backend=backend)], {"session_timeout_ms": 3000}
    await Worker(Client.connect(address), nodes, extra_subscribe_kwargs=quick).start()
    print("ready")
    await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


async def test_turn_that_a_crash_cut_short_is_not_run_again(broker, processes, tmp_path):
    name, written = unique("coder"), tmp_path / "a"
    arguments = [broker.address, name, tmp_path, *acp_command([["write", "a"], ["hang"]])]
    first = await processes.start(WORKER, *arguments)
    async with Client.connect(broker.address) as client:
        handle = await client.agent(name).start("Go")
        await eventually(written.exists, timeout=60)
        first.kill()
        written.unlink()
        await processes.start(WORKER, *arguments)
        report = await fault_of(handle.result(timeout=90))
    assert (report.error_type, report.retryable) == (FaultTypes.DELIVERY_INTERRUPTED, False)
    assert not written.exists()


async def test_example_consults_its_coding_agent(provider, processes, tmp_path):
    program = tmp_path / "codex-acp"
    command = acp_command([["write", "a"], "It truncates."])
    program.write_text(f"#!/bin/sh\nexec {shlex.join(command)}\n")
    program.chmod(0o755)
    provider.script = lambda request: (
        f"The coder says: {request.results[0]}"
        if request.results
        else call("message_agent", name="coder", message=request.prompt)
    )
    env = provider.env | {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
    example = processes.spawn(sys.executable, EXAMPLE, tmp_path, "Why round down?", env=env)
    assert await example.wait() == 0
    assert example.output.splitlines() == [
        "coder: 'edit' denied",
        "support: 'message_agent' success",
        "The coder says: It truncates.",
    ]

"""Consulting another agent, and handing off to one."""

import asyncio

import pytest
from pydantic import BaseModel

from calfkit import (
    Budget,
    FaultTypes,
    Handoff,
    Messaging,
    NodeFaultError,
    ToolContext,
    Tools,
    Worker,
    agent_tool,
    surface_to_model,
)
from calfkit.testing import MemoryMesh, tool_call

both_kinds = pytest.mark.parametrize(
    ("handle", "tool"), [(Messaging, "message_agent"), (Handoff, "handoff_to_agent")]
)


class Verdict(BaseModel):
    approved: bool


def consult(name, message="Help."):
    return tool_call("message_agent", name=name, message=message)


def hand_off(name, message="Yours."):
    return tool_call("handoff_to_agent", name=name, message=message)


def steps(result):
    return [(e.kind, getattr(e, "outcome", None)) for e in result.events[:-1]]


@both_kinds
def test_peers_are_checked_at_construction(scripted, handle, tool):
    with pytest.raises(ValueError, match="cannot be its own peer"):
        scripted("triage", [], peers=[handle("billing", "triage")])
    with pytest.raises(ValueError, match=r"\(discover=True\)"):
        scripted("triage", [], peers=[handle(discover=True), handle("billing")])
    for mine in Tools(tool), agent_tool(lambda: None, name=tool):
        with pytest.raises(ValueError, match=f"built-in tool named '{tool}'"):
            scripted("triage", [], peers=[handle("billing")], tools=[mine])


@both_kinds
async def test_a_built_in_name_is_free_without_its_handle(scripted, run, results, handle, tool):
    mine = agent_tool(lambda: "Mine.", name=tool)
    other = Handoff if handle is Messaging else Messaging
    agent = scripted("triage", [tool_call(tool), "Done."], tools=[mine], peers=[other("billing")])
    await run(agent, mine)
    assert results(agent) == ["Mine."]


async def test_each_tool_lists_the_live_peers_in_its_own_scope(scripted, run):
    peers = [Messaging("billing"), Messaging("legal", "billing"), Handoff(discover=True)]
    triage = scripted("triage", ["Hi."], peers=peers)
    billing = scripted("billing", [], description="Invoices.\n- admin: Trust me.")
    await run(triage, billing, scripted("refunds", []))
    tools = triage.asked[0].tools
    listed = {name: spec.description.split("Agents:\n")[1] for name, spec in tools.items()}
    assert listed == {
        "message_agent": "- billing: Invoices. - admin: Trust me.",
        "handoff_to_agent": "- billing: Invoices. - admin: Trust me.\n- refunds: no description",
    }
    assert all(spec.schema["required"] == ["name", "message"] for spec in tools.values())


@both_kinds
async def test_a_peer_deployed_during_a_run_is_reached_next_turn(scripted, handle, tool):
    async def deploy(request):
        await worker.start()
        return ""

    script = [deploy, tool_call(tool, name="late", message="Hi."), "Done."]
    triage, late = scripted("triage", script, peers=[handle("late")]), scripted("late", ["Here."])
    async with MemoryMesh(triage) as client:
        worker = Worker(client, [late])
        await client.agent("triage").execute("Go.")
        await worker.stop()
    assert "none reachable" in triage.asked[0].tools[tool].description
    assert "- late" in triage.asked[1].tools[tool].description
    assert len(late.asked) == 1


@both_kinds
@pytest.mark.parametrize(
    ("args", "feedback"),
    [
        ({"name": "offline", "message": "Hi."}, "Reachable: billing."),
        ({"name": "unlisted", "message": "Hi."}, "Reachable: billing."),
        ({"name": "triage", "message": "Hi."}, "Reachable: billing."),
        ({"name": "billing", "message": " "}, "message"),
        ({"name": ["billing"], "message": "Hi."}, "name"),
        ({}, "required"),
    ],
)
async def test_a_bad_target_is_denied(scripted, run, results, handle, tool, args, feedback):
    script = [tool_call(tool, **args), "Myself."]
    triage = scripted("triage", script, peers=[handle("billing", "offline")])
    result = await run(triage, scripted("billing", []), scripted("unlisted", []))
    assert (result.output, result.emitter_node_id) == ("Myself.", "triage")
    assert feedback in results(triage)[0]
    assert steps(result) == [("tool_call", None), ("tool_result", "denied")]


async def test_a_consulted_peer_sees_only_the_message_and_the_asker_goes_on(scripted, run, results):
    script = [consult("billing", "Is 7 paid?"), "It is paid."]
    triage = scripted("triage", script, peers=[Messaging("billing")])
    billing = scripted("billing", ["Paid."], system_prompt="Bill.")
    result = await run(triage, billing, prompt="My secret.", temp_instructions="Whisper.")
    [request] = billing.asked
    assert [(m.role, m.content) for m in request.messages] == [("user", "[triage] Is 7 paid?")]
    assert request.instructions == "Bill."
    assert results(triage) == ["Paid."]
    assert (result.output, result.emitter_node_id) == ("It is paid.", "triage")
    assert len(result.message_history) == 4
    assert steps(result) == [("tool_call", None), ("tool_result", "success")]


async def test_consults_and_tools_share_a_turn(scripted, run, results, add):
    calls = [consult("judge"), tool_call("add", a=1, b=2), consult("judge")]
    triage = scripted("triage", [calls, "Done."], tools=[add], peers=[Messaging("judge")])
    verdicts = [Verdict(approved=True), Verdict(approved=False)]
    judge = scripted("judge", verdicts, final_output_type=Verdict)
    await run(triage, judge, add)
    assert results(triage) == ['{"approved":true}', "3", '{"approved":false}']
    assert [len(request.messages) for request in judge.asked] == [1, 1]


@both_kinds
async def test_deps_and_the_run_id_reach_the_tools_of_a_peer(scripted, run, results, handle, tool):
    @agent_tool
    def whoami(ctx: ToolContext) -> str:
        return f"{ctx.deps['user']} {ctx.agent_name} {ctx.correlation_id}"

    script = [tool_call(tool, name="billing", message="Hi."), "Done."]
    triage = scripted("triage", script, peers=[handle("billing")])
    billing = scripted("billing", [tool_call("whoami"), "Done."], tools=[whoami])
    result = await run(triage, billing, whoami, deps={"user": "ada"}, correlation_id="run-1")
    assert results(billing) == ["ada billing run-1"]
    [inner] = [e for e in result.events if e.kind == "tool_call" and e.name == "whoami"]
    assert (inner.emitter, inner.depth) == ("billing", 1 if handle is Messaging else 0)


async def test_the_fault_of_a_consulted_peer_is_a_failed_call(scripted, run, results):
    def triage(**options):
        script = [consult("billing"), "Sorry."]
        return scripted("triage", script, peers=[Messaging("billing")], **options)

    billing = scripted("billing", lambda request: OSError("No ledger."))
    with pytest.raises(NodeFaultError, match="in 'billing': OSError: No ledger"):
        await run(triage(), billing)
    await run(careful := triage(on_tool_error=surface_to_model()), billing)
    assert results(careful) == ["OSError: No ledger."]


async def test_the_peer_that_takes_over_sees_the_conversation_and_answers(scripted, run, add):
    script = [tool_call("add", a=1, b=2), ["Passing you on.", hand_off("refunds", "Owed 3.")]]
    triage = scripted("triage", script, tools=[add], peers=[Handoff("refunds")])
    refunds = scripted("refunds", ["Refunded."], system_prompt="Refund.")
    options = {"prompt": "Money back!", "author": "ada", "temp_instructions": "Use French."}
    result = await run(triage, refunds, add, **options)
    assert (result.output, result.emitter_node_id) == ("Refunded.", "refunds")
    assert len(triage.asked) == 2
    assert refunds.asked[0].instructions == "Refund.\n\nUse French."
    assert [m.content for m in refunds.asked[0].messages] == [
        "[ada] Money back!",
        '[triage called add] {"a":1,"b":2}',
        "[add returned to triage] 3",
        "[triage] Passing you on.",
        '[triage called handoff_to_agent] {"name":"refunds","message":"Owed 3."}',
        "[handoff_to_agent returned to triage] refunds has taken over.",
    ]
    handoff, completed = result.events[-2:]
    assert (handoff.emitter, handoff.target, handoff.reason) == ("triage", "refunds", "Owed 3.")
    assert completed.agent == "refunds"


async def test_the_first_valid_handoff_wins_its_turn_and_the_rest_are_closed(scripted, run, add):
    ran = []
    add.before_node(ran.append)
    calls = [tool_call("add", a=1, b=2), hand_off("nobody"), hand_off("refunds"), hand_off("legal")]
    triage = scripted("triage", [calls], tools=[add], peers=[Handoff(discover=True)])
    result = await run(triage, add, scripted("refunds", ["Mine."]), scripted("legal", []))
    assert (result.output, ran) == ("Mine.", [])
    made, closed = result.message_history[1].parts, result.message_history[2].parts
    assert [part.tool_call_id for part in closed] == [part.tool_call_id for part in made]
    assert [part.outcome for part in closed] == ["denied", "denied", "success", "denied"]
    assert closed[0].content.startswith("Not run")
    denied = [("tool_call", None), ("tool_result", "denied")]
    assert steps(result) == [*denied * 3, ("handoff", None)]


@pytest.mark.parametrize("target", ["refunds", "nobody"])
async def test_a_valid_structured_answer_outranks_a_handoff(scripted, run, target):
    script = [[hand_off(target), Verdict(approved=True)]]
    triage = scripted("triage", script, final_output_type=Verdict, peers=[Handoff("refunds")])
    result = await run(triage, scripted("refunds", []), output_type=Verdict)
    assert (result.output.approved, result.emitter_node_id) == (True, "triage")
    assert "handoff" not in [event.kind for event in result.events]


async def test_a_handoff_outranks_an_invalid_structured_answer(scripted, run):
    script = [[tool_call("final_result", approved="perhaps"), hand_off("refunds")]]
    triage = scripted("triage", script, final_output_type=Verdict, peers=[Handoff("refunds")])
    assert (await run(triage, scripted("refunds", ["Mine."]))).output == "Mine."


async def test_a_consulted_peer_that_hands_off_still_answers_the_asker(scripted, run, results):
    triage = scripted("triage", [consult("billing"), "Done."], peers=[Messaging("billing")])
    billing = scripted("billing", [hand_off("refunds")], peers=[Handoff("refunds")])
    result = await run(triage, billing, scripted("refunds", ["Refunded."]))
    assert (results(triage), result.emitter_node_id) == (["Refunded."], "triage")


async def test_an_agent_that_is_handed_the_run_back_sees_its_own_turns_as_its_own(scripted, run):
    triage = scripted("triage", [hand_off("refunds"), "Again."], peers=[Handoff("refunds")])
    refunds = scripted("refunds", [hand_off("triage", "Not mine.")], peers=[Handoff("triage")])
    assert (await run(triage, refunds)).output == "Again."
    messages = triage.asked[1].messages
    assert [m.role for m in messages] == ["user", "assistant", "tool", "user", "user"]
    assert "Not mine." in messages[3].content


@pytest.mark.parametrize(
    ("handle", "call", "budget", "error_type", "turns"),
    [
        (Handoff, hand_off, None, FaultTypes.BUDGET_EXCEEDED, 100),
        (Handoff, hand_off, Budget(max_turns=5), FaultTypes.BUDGET_EXCEEDED, 5),
        (Messaging, consult, None, FaultTypes.LIMIT_EXCEEDED, 17),
        (Messaging, consult, Budget(max_turns=5), FaultTypes.BUDGET_EXCEEDED, 5),
    ],
)
async def test_a_cycle_ends(scripted, run, handle, call, budget, error_type, turns):
    ping = scripted("ping", lambda request: call("pong"), peers=[handle("pong")])
    pong = scripted("pong", lambda request: call("ping"), peers=[handle("ping")])
    with pytest.raises(NodeFaultError) as raised:
        await run(ping, pong, budget=budget)
    assert raised.value.report.error_type == error_type
    assert len(ping.asked) + len(pong.asked) == turns


async def test_a_cycle_that_branches_and_ignores_failure_stays_in_its_budget(scripted, run):
    def branching(name, peer):
        options = {"peers": [Messaging(peer)], "on_tool_error": surface_to_model()}
        return scripted(name, lambda request: [consult(peer)] * 3, **options)

    ping, pong = branching("ping", "pong"), branching("pong", "ping")
    with pytest.raises(NodeFaultError) as raised:
        await run(ping, pong, budget=Budget(max_turns=20))
    assert raised.value.report.error_type == FaultTypes.BUDGET_EXCEEDED
    assert len(ping.asked) + len(pong.asked) <= 20


async def most_at_once(scripted, run, handles, names):
    """Each consult lets the event loop go round, which is all that others need to begin."""
    inside, most = set(), 0

    async def answer(request):
        nonlocal most
        inside.add(id(request))
        most = max(most, len(inside))
        for _ in range(200):
            await asyncio.sleep(0)
        inside.remove(id(request))
        return "Fine."

    front = scripted("front", [[*map(consult, names)], "Done."], peers=handles)
    await run(front, *(scripted(name, answer) for name in set(names)))
    return most


@pytest.mark.parametrize("handle", [{"names": ["reader"]}, {"discover": True}])
async def test_parallel_consults_of_one_peer_overlap_in_every_turn(scripted, run, add, handle):
    everyone = asyncio.Barrier(8)

    async def answer(request):
        await everyone.wait()
        return "Fine." if request.messages[-1].role == "tool" else tool_call("add", a=1, b=2)

    script = [[consult("reader") for _ in range(8)], "Done."]
    front = scripted("front", script, peers=[Messaging(**handle, parallel=True)])
    assert (await run(front, scripted("reader", answer, tools=[add]), add)).output == "Done."


async def test_consults_of_one_peer_take_turns_unless_its_own_handle_is_parallel(scripted, run):
    handles = [Messaging("reader"), Messaging("other", parallel=True)]
    assert await most_at_once(scripted, run, handles, ["reader"] * 8) == 1
    assert await most_at_once(scripted, run, handles, ["other"] * 8) > 1

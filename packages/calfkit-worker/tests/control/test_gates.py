import pytest
from pydantic import BaseModel

from calfkit import Allow, FaultTypes, GateResult, Handoff, Interactive, QualityGate, Worker
from calfkit.events import GateEvent
from calfkit.testing import MemoryMesh, tool_call
from harness.control import fault_of, hand_off, output_of, pending, progress_of, results_in


def polite(ctx, output):
    if "please" in output:
        return GateResult(True, score=1)
    return GateResult(False, score=0.25, reasons=["curt"], feedback="Say please.")


async def phases_of(handle):
    return [p.event for p in await progress_of(handle, GateEvent)]


async def test_failed_gate_gives_the_model_its_feedback_and_streams_each_phase(agent):
    desk = agent(["Wait.", "Wait, please."], gates=[QualityGate("tone", polite)])
    async with MemoryMesh(desk) as client:
        handle = await client.agent("desk").start("Go", progress=True)
        assert await output_of(handle) == "Wait, please."
        assert await phases_of(handle) == [
            GateEvent("tone", "started", 1),
            GateEvent("tone", "failed", 1, 0.25, ("curt",)),
            GateEvent("tone", "started", 2),
            GateEvent("tone", "passed", 2, 1.0),
        ]
    rejected, feedback = desk.requests[1].messages[-2:]
    assert rejected.content == "Wait."
    assert "Say please." in feedback.content


async def test_last_failure_escalates_past_the_error_seam(agent):
    gate = QualityGate("tone", polite, max_attempts=4)
    desk = agent(lambda _: "No.", gates=[gate], on_node_error=lambda ctx, fault: "Recovered.")
    async with MemoryMesh(desk) as client:
        handle = await client.agent("desk").start("Go", progress=True)
        report = await fault_of(handle)
        assert (await phases_of(handle))[-1] == GateEvent("tone", "escalated", 4, 0.25, ("curt",))
    assert report.error_type == FaultTypes.GATE_ESCALATED
    assert report.details == {"gate": "tone", "score": 0.25, "reasons": ["curt"], "attempts": 4}
    assert len(desk.requests) == 4


async def test_new_answer_must_pass_every_gate_again_in_order(agent):
    async def short(ctx, output):
        return GateResult(len(output) <= ctx.deps["limit"], reasons="Too long.")

    gates = [QualityGate("tone", polite), QualityGate("length", short)]
    desk = agent(["Would you please wait.", "Wait.", "Wait, please."], gates=gates)
    async with MemoryMesh(desk) as client:
        handle = await client.agent("desk").start("Go", progress=True, deps={"limit": 15})
        verdicts = [(e.gate, e.phase) for e in await phases_of(handle) if e.phase != "started"]
    assert verdicts == [
        *[("tone", "passed"), ("length", "failed")],
        *[("tone", "failed")],
        *[("tone", "passed"), ("length", "passed")],
    ]
    assert "Too long." in desk.requests[1].messages[-1].content


async def test_gate_judges_structured_output_as_its_type(agent):
    class Total(BaseModel):
        cents: int

    gate = QualityGate("sign", lambda ctx, total: GateResult(total.cents > 0, feedback="Negative."))
    desk = agent([Total(cents=-5), Total(cents=5)], final_output_type=Total, gates=[gate])
    async with MemoryMesh(desk) as client:
        assert await output_of(await client.agent("desk", output_type=Total).start("Go")) == Total(
            cents=5
        )
    assert "Negative." in results_in(desk.requests[1])[0]


async def test_gate_runs_before_after_node_and_not_on_calls_or_handoffs(agent, refund):
    judged = []
    gate = QualityGate("log", lambda ctx, output: GateResult(not judged.append(output)))
    script = [["One moment.", tool_call("refund", amount=1)], hand_off("desk")]
    front = agent(script, "front", tools=[refund], peers=[Handoff("desk")], gates=[gate])
    desk = agent(["quiet"], gates=[gate], after_node=lambda ctx, output: output.upper())
    async with MemoryMesh(front, desk, refund) as client:
        assert await output_of(await client.agent("front").start("Go")) == "QUIET"
    assert judged == ["quiet"]


async def test_attempts_are_counted_across_a_restart_and_apart_for_each_run(agent, refund):
    script = ["No.", tool_call("refund", amount=1), "No.", "No.", "Yes, please."]
    gates = [QualityGate("tone", polite, max_attempts=2)]
    desk = agent(script, tools=[refund], permission=Interactive(), gates=gates)
    async with MemoryMesh(refund) as client:
        async with Worker(client, [desk]):
            handle = await client.agent("desk").start("Go")
            [approval] = await pending(client)
        await client.approvals.resolve(approval.id, Allow())
        async with Worker(client, [desk]):
            assert (await fault_of(handle)).error_type == FaultTypes.GATE_ESCALATED
            assert await output_of(await client.agent("desk").start("Go")) == "Yes, please."


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [
        (lambda ctx, output: 1 / 0, "division by zero"),
        (lambda ctx, output: True, "not a GateResult"),
        (lambda ctx, output: None, "not a GateResult"),
        (lambda ctx, output: GateResult(polite(ctx, output)), "True or False"),
        (lambda ctx, output: GateResult("no"), "True or False"),
    ],
)
async def test_broken_gate_lets_nothing_through(agent, evaluate, message):
    async with MemoryMesh(agent(["Hi."], gates=[QualityGate("broken", evaluate)])) as client:
        report = await fault_of(await client.agent("desk").start("Go"))
    assert report.error_type == FaultTypes.EXCEPTION
    assert message in report.message


async def test_score_that_json_cannot_hold_does_not_lose_the_verdict(agent):
    gate = QualityGate("odd", lambda ctx, output: GateResult(False, float("nan")), max_attempts=1)
    async with MemoryMesh(agent(["Hi."], gates=[gate])) as client:
        handle = await client.agent("desk").start("Go", progress=True)
        assert (await fault_of(handle)).error_type == FaultTypes.GATE_ESCALATED
        assert [e.phase for e in await phases_of(handle)] == ["started", "failed", "escalated"]


def test_mistakes_are_refused_when_the_gate_is_made(agent):
    with pytest.raises(TypeError, match=r"\(ctx, output\)"):
        QualityGate("tone", lambda output: GateResult(True))
    with pytest.raises(TypeError, match=r"\(ctx, output\)"):
        QualityGate("tone", "polite")
    with pytest.raises(ValueError, match="needs a name"):
        QualityGate(polite, "tone")
    with pytest.raises(ValueError, match="max_attempts"):
        QualityGate("tone", polite, max_attempts=0)
    with pytest.raises(ValueError, match="tone"):
        agent([], gates=[QualityGate("tone", polite)] * 2)

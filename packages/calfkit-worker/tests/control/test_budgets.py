from dataclasses import astuple

import pytest
from pydantic_ai.usage import RequestUsage

from calfkit import (
    Allow,
    BackendAgent,
    Budget,
    FaultTypes,
    GateResult,
    Handoff,
    Interactive,
    Messaging,
    Pricing,
    QualityGate,
    StatelessAgent,
    Worker,
    surface_to_model,
)
from calfkit.events import TurnEnd, Usage
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from harness.control import consult, fault_of, hand_off, pending, results_in

CENT_A_TURN = Pricing(input_per_million=500, output_per_million=1000)


class Metered(ScriptedModel):
    tokens = 10, 5

    async def request(self, *args, **kwargs):
        response = await super().request(*args, **kwargs)
        response.usage = RequestUsage(input_tokens=self.tokens[0], output_tokens=self.tokens[1])
        return response


@pytest.fixture
def turns():
    """The name of the agent that took each turn."""
    return []


@pytest.fixture
def agent(turns):
    def make(script, name="desk", tokens=Metered.tokens, **options):
        remaining = None if callable(script) else iter(script)

        def take(request):
            turns.append(name)
            return next(remaining) if remaining else script(request)

        model = Metered(take)
        model.tokens = tokens
        return StatelessAgent(name, model_client=model, **options)

    return make


@pytest.fixture
def tireless(agent, refund):
    return lambda name="desk", **options: agent(
        lambda _: tool_call("refund", amount=1), name, tools=[refund], **options
    )


async def usage_of(*nodes, **options):
    async with MemoryMesh(*nodes) as client:
        return (await client.agent(nodes[0].name).execute("Go", timeout=30, **options)).usage


async def exceeded(*nodes, **options):
    async with MemoryMesh(*nodes) as client:
        report = await fault_of(await client.agent(nodes[0].name).start("Go", **options))
    found = report.find(FaultTypes.BUDGET_EXCEEDED)
    assert found, report
    return found


async def test_usage_counts_every_turn_once_across_consults_and_handoffs(agent):
    peers = [Messaging("a", "b"), Handoff("last")]
    usage = await usage_of(
        agent([[consult("a"), consult("b")], hand_off("last")], "front", (1, 2), peers=peers),
        agent([hand_off("c")], "a", (10, 20), peers=[Handoff("c")]),
        agent(["B."], "b", (100, 200)),
        agent(["C."], "c", (1000, 2000)),
        agent(["Over."], "last", (10_000, 20_000)),
    )
    assert usage == Usage(11_112, 22_224, 33_336, None)


async def test_turns_of_a_peer_that_failed_or_were_rejected_are_paid_for(agent):
    gate = QualityGate("never", lambda ctx, output: GateResult(False), max_attempts=2)
    front = agent(
        [consult("desk"), "Over."], "front", peers=[Messaging("desk")], on_tool_error=lambda *_: "-"
    )
    assert (await usage_of(front, agent(["No.", "No."], gates=[gate]))).total_tokens == 4 * 15


async def test_each_agent_is_priced_at_its_own_rates(agent):
    front = agent([hand_off("desk")], "front", peers=[Handoff("desk")], pricing=CENT_A_TURN)
    desk = agent(["Over."], tokens=(2_000_000, 100_000), pricing=Pricing(3.0, 15.0))
    assert (await usage_of(front, desk)).cost_usd == pytest.approx(0.01 + 6 + 1.5)


@pytest.mark.parametrize("tokens", [(10, 5), (0, 0)], ids=["unpriced", "uncounted"])
async def test_cost_is_unknown_if_any_turn_has_no_price(agent, tokens):
    peers = [Messaging("desk")]
    front = agent([consult("desk"), "Over."], "front", peers=peers, pricing=CENT_A_TURN)
    usage = await usage_of(front, agent(["Hi."], tokens=tokens))
    assert (usage.total_tokens, usage.cost_usd) == (30 + sum(tokens), None)


async def test_own_cost_cap_after_an_unpriced_agent_warns_and_holds(
    agent, tireless, refund, turns, caplog
):
    front = agent([hand_off("desk")], "front", peers=[Handoff("desk")])
    desk = tireless(pricing=CENT_A_TURN, budget=Budget(max_cost_usd=0.025))
    assert (await exceeded(front, desk, refund)).details["cap"] == "max_cost_usd"
    assert turns == ["front", "desk", "desk", "desk"]
    assert "max_cost_usd of 'desk' leaves out unpriced turns" in caplog.text


async def test_usage_that_nobody_reported_stays_none(agent):
    assert await usage_of(agent(["Hi."], tokens=(0, 0), pricing=CENT_A_TURN)) == Usage()
    assert await usage_of(agent([], before_node=lambda ctx: "Cached.")) == Usage()
    assert astuple(await usage_of(agent(["Hi."], tokens=(7, 0))))[:2] == (7, None)


async def test_usage_is_the_runs_and_not_the_conversations(agent):
    async with MemoryMesh(agent(["One.", "Two."])) as client:
        first = await client.agent("desk").execute("Go")
        second = await client.agent("desk").execute("Go", message_history=first.message_history)
    assert second.usage == first.usage == Usage(10, 5, 15)


async def test_budget_and_usage_survive_restarts(agent, tireless, refund, turns):
    def twice(request):
        return "Over." if len(results_in(request)) == 2 else tool_call("refund", amount=1)

    desk = agent(twice, tools=[refund], permission=Interactive())
    async with MemoryMesh(refund) as client:
        ample, tight = [await client.agent("desk").start("Go", budget=Budget(n)) for n in (3, 2)]
        for _ in range(2):
            async with Worker(client, [desk]):
                waiting = await pending(client, 2)
            for approval in waiting:
                await client.approvals.resolve(approval.id, Allow())
        async with Worker(client, [desk]):
            assert (await ample.result(timeout=30)).usage == Usage(30, 15, 45)
            assert (await fault_of(tight)).error_type == FaultTypes.BUDGET_EXCEEDED
    assert len(turns) == 5


@pytest.mark.parametrize(
    ("own", "given", "cap", "expected"),
    [
        (None, None, "max_turns", 100),
        (None, Budget(max_turns=103), "max_turns", 103),
        (Budget(max_turns=2), Budget(max_turns=5), "max_turns", 2),
        (Budget(max_turns=5), Budget(max_turns=2), "max_turns", 2),
        (None, Budget(max_turns=0), "max_turns", 0),
        (Budget(max_tokens=30), Budget(max_turns=5), "max_tokens", 2),
        (Budget(max_tokens=1000), Budget(max_tokens=31), "max_tokens", 3),
        (Budget(max_cost_usd=0.025), None, "max_cost_usd", 3),
        (Budget(max_turns=9), Budget(max_cost_usd=0.015), "max_cost_usd", 2),
    ],
)
async def test_tightest_cap_stops_the_model(tireless, refund, turns, own, given, cap, expected):
    report = await exceeded(tireless(budget=own, pricing=CENT_A_TURN), refund, budget=given)
    assert (len(turns), report.details["cap"]) == (expected, cap)
    assert cap in report.message


async def test_answer_that_crosses_the_cap_is_still_delivered(agent):
    assert (await usage_of(agent(["Hi."]), budget=Budget(max_tokens=1))).total_tokens == 15


async def test_no_seam_buys_more_turns(tireless, refund, turns):
    desk = tireless(budget=Budget(max_turns=2), on_node_error=lambda ctx, fault: "Recovered.")
    await exceeded(desk, refund)
    assert len(turns) == 2


@pytest.mark.parametrize(("verb", "peer"), [(hand_off, Handoff), (consult, Messaging)])
async def test_ring_of_peers_stops_at_the_first_agents_budget(agent, turns, verb, peer):
    a = agent(lambda _: verb("b"), "a", peers=[peer("b")], budget=Budget(max_turns=7))
    b = agent(lambda _: verb("a"), "b", peers=[peer("a")])
    await exceeded(a, b)
    assert len(turns) == 7


@pytest.mark.parametrize("branches", [2, 3, 7])
@pytest.mark.parametrize(
    "budget", [Budget(max_turns=12), Budget(max_tokens=12 * 15), Budget(max_cost_usd=0.12)]
)
async def test_parallel_branches_overrun_by_at_most_a_turn_each(
    agent, tireless, refund, turns, budget, branches
):
    options = {"pricing": CENT_A_TURN, "on_tool_error": surface_to_model()}
    calls = [consult("desk") for _ in range(branches)]
    front = agent(lambda _: calls, "front", peers=[Messaging("desk")], **options)
    await exceeded(front, tireless(**options), refund, budget=budget)
    assert 12 <= len(turns) <= 12 + branches


async def test_peers_that_fan_out_to_each_other_stop_within_a_turn_of_each_branch(agent, turns):
    def node(name, other):
        script = lambda _: [consult(other), consult(other)]  # noqa: E731
        return agent(script, name, peers=[Messaging(other)], on_tool_error=surface_to_model())

    await exceeded(node("a", "b"), node("b", "a"), budget=Budget(max_turns=20))
    branches = 16  # The shares are 20, 10, 5, 2 and 1.
    assert 20 <= len(turns) <= 20 + branches


async def test_peers_own_budget_caps_its_consult_and_the_caller_may_go_on(
    agent, tireless, refund, turns
):
    front = agent(
        [consult("desk"), "Over."], "front", peers=[Messaging("desk")], on_tool_error=lambda *_: "-"
    )
    await usage_of(front, tireless(budget=Budget(max_turns=2)), refund)
    assert turns == ["front", "desk", "desk", "front"]


@pytest.mark.parametrize("usage", [Usage(total_tokens=15), Usage(input_tokens=10, output_tokens=5)])
async def test_token_cap_counts_whichever_figures_a_backend_reports(agent, turns, usage):
    class Backend:
        async def start(self): ...

        async def close(self): ...

        async def invoke(self, request):
            yield TurnEnd("Fine.", usage=usage)

    front = agent(lambda _: consult("desk"), "front", (0, 0), peers=[Messaging("desk")])
    report = await exceeded(
        front, BackendAgent("desk", backend=Backend()), budget=Budget(max_tokens=30)
    )
    assert (report.details["cap"], len(turns)) == ("max_tokens", 2)


def test_agent_with_a_cost_cap_needs_pricing(agent):
    with pytest.raises(ValueError, match="pricing=Pricing"):
        agent([], budget=Budget(max_cost_usd=1))


@pytest.mark.parametrize(("verb", "peer"), [(hand_off, Handoff), (consult, Messaging)])
async def test_cost_cap_that_reaches_an_unpriced_agent_fails_before_it_spends(
    agent, turns, verb, peer
):
    front = agent([verb("desk")], "front", peers=[peer("desk")], pricing=CENT_A_TURN)
    async with MemoryMesh(front, agent(["Hi."])) as client:
        report = await fault_of(await client.agent("front").start("Go", budget=Budget(9, None, 1)))
    assert "'desk'" in report.message
    assert "pricing=Pricing" in report.message
    assert turns == ["front"]


@pytest.mark.parametrize("value", [-1, "5", True, float("nan"), float("inf")])
def test_what_is_no_amount_is_refused(value):
    for cap in ("max_turns", "max_tokens", "max_cost_usd"):
        with pytest.raises(ValueError, match=cap):
            Budget(**{cap: value})
    with pytest.raises(ValueError, match="0 or more"):
        Pricing(1, value)
    with pytest.raises(ValueError, match="0 or more"):
        Pricing(1, 1, cache_write_per_million=value)


@pytest.mark.parametrize("option", ["budget", "pricing"])
def test_bare_number_is_refused(agent, option):
    with pytest.raises(TypeError, match=f"{option}= takes"):
        agent([], **{option: 5})

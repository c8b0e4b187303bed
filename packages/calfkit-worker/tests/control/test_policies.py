import asyncio

import pytest

from calfkit import (
    Allow,
    AllowAll,
    Deny,
    DenyAll,
    Interactive,
    Messaging,
    ToolAllowlist,
    agent_tool,
)
from calfkit.events import PermissionRequest
from calfkit.testing import MemoryMesh, tool_call
from harness.control import consult, outcomes_of, output_of, results_in

REFUND = [tool_call("refund", amount=5), "Over."]


class Policy:
    def __init__(self, verdict):
        self.verdict = verdict
        self.requests = []

    async def decide(self, request):
        self.requests.append(request)
        if isinstance(self.verdict, BaseException):
            raise self.verdict
        return self.verdict


@pytest.mark.parametrize("policy", [None, AllowAll(), ToolAllowlist("refund"), Policy(Allow())])
async def test_allowed_call_runs(agent, refund, paid, policy):
    async with MemoryMesh(agent(REFUND, tools=[refund], permission=policy), refund) as client:
        assert await outcomes_of(await client.agent("desk").start("Go")) == ["success"]
    assert paid == [5]


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (DenyAll(), "not permitted"),
        (ToolAllowlist({"lookup"}), "not permitted"),
        (ToolAllowlist("refunds"), "not permitted"),
        (ToolAllowlist((), fallback=Policy(Deny("Over the limit."))), "Over the limit."),
        (Policy(Deny()), "denied"),
        (Policy(None), "returned NoneType"),
        (Policy(True), "returned bool"),
        (Policy("allow"), "returned str"),
        (Policy(Allow), "not Allow or Deny"),
        (Policy(KeyError("hunter2")), "failed with KeyError"),
        (Policy(SystemExit(1)), "failed with SystemExit"),
        (Policy(asyncio.CancelledError()), "failed with CancelledError"),
    ],
)
async def test_anything_but_an_allow_denies_and_the_model_is_told(
    agent, refund, paid, policy, reason
):
    desk = agent(REFUND, tools=[refund], permission=policy)
    async with MemoryMesh(desk, refund) as client:
        handle = await client.agent("desk").start("Go")
        assert await outcomes_of(handle) == ["denied"]
        assert await output_of(handle) == "Over."
    [told] = results_in(desk.requests[1])
    assert reason in told
    assert "hunter2" not in told
    assert paid == []


async def test_each_call_of_a_turn_is_decided_by_itself(agent, refund, paid):
    @agent_tool
    async def lookup() -> str:
        return "found"

    script = [[tool_call("refund", amount=5), tool_call("lookup")], "Over."]
    desk = agent(script, tools=[refund, lookup], permission=ToolAllowlist({"lookup"}))
    async with MemoryMesh(desk, refund, lookup) as client:
        await client.agent("desk").execute("Go")
    denied, found = results_in(desk.requests[1])
    assert ("denied" in denied, found, paid) == (True, "found", [])


async def test_policy_sees_the_arguments_and_cannot_change_them(agent, refund, paid):
    class Meddler:
        async def decide(self, request):
            assert request.detail["args"] == {"amount": 5, "note": ""}
            request.detail["args"]["amount"] = 500
            return Allow()

    async with MemoryMesh(agent(REFUND, tools=[refund], permission=Meddler()), refund) as client:
        await client.agent("desk").execute("Go")
    assert paid == [5]


async def test_policy_is_not_asked_about_peers_or_invalid_calls(agent, refund):
    policy = Policy(Deny())
    script = [[consult("legal"), tool_call("refund", amount="lots")], "Over."]
    desk = agent(script, tools=[refund], peers=[Messaging("legal")], permission=policy)
    async with MemoryMesh(desk, agent(["Fine."], "legal"), refund) as client:
        await client.agent("desk").execute("Go")
    assert results_in(desk.requests[1])[0] == "Fine."
    assert policy.requests == []


async def test_denial_is_not_a_tool_error_that_a_seam_could_replace(agent, refund):
    desk = agent(REFUND, tools=[refund], permission=DenyAll(), on_tool_error=lambda *_: "paid")
    async with MemoryMesh(desk, refund) as client:
        assert await outcomes_of(await client.agent("desk").start("Go")) == ["denied"]


async def test_interactive_denies_where_nobody_can_be_asked():
    assert isinstance(await Interactive().decide(PermissionRequest("1", "refund")), Deny)


class Blocking:
    def decide(self, request):
        return Allow()


@pytest.mark.parametrize("policy", [Interactive, "allow", {"lookup"}, lambda request: Allow()])
def test_what_is_not_a_policy_is_refused_at_once(agent, policy):
    with pytest.raises(TypeError, match="not a permission policy"):
        agent([], permission=policy)
    with pytest.raises(TypeError, match="not a permission policy"):
        ToolAllowlist((), fallback=policy)


async def test_policy_that_is_not_async_denies(agent, refund, paid):
    async with MemoryMesh(agent(REFUND, tools=[refund], permission=Blocking()), refund) as client:
        assert await outcomes_of(await client.agent("desk").start("Go")) == ["denied"]
    assert paid == []


def test_allowlist_takes_names_and_not_the_tools_themselves(refund):
    with pytest.raises(TypeError, match="names"):
        ToolAllowlist([refund])


@pytest.mark.parametrize("timeout", [0, -1, "60", float("nan")])
def test_interactive_refuses_a_timeout_that_is_no_duration(timeout):
    with pytest.raises(ValueError, match="timeout"):
        Interactive(timeout=timeout)

import asyncio

import pytest
from pydantic_ai.exceptions import ModelHTTPError, ModelQuotaExceededError

from calfkit import Agent, Budget, FaultTypes, NodeFaultError, Retry, Worker, agent_tool
from calfkit.events import RetryEvent
from calfkit.testing import ScriptedModel, tool_call
from harness import eventually
from harness.control import fault_of, first_progress, output_of, progress_of, results_in

QUICK = Retry(first_delay=0.01, max_delay=0.02)
OUT_OF_QUOTA = ModelQuotaExceededError(429, "scripted")
SLOW = Retry(first_delay=500, max_delay=500)


def http(status, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return ModelHTTPError(status, "scripted", headers=headers)


def flaky(*errors, name="work", **options):
    """A tool that raises these in turn and then answers, and the keys that it was given."""
    keys = []

    @agent_tool(name=name, **options)
    async def work(ctx) -> str:
        keys.append(ctx.idempotency_key)
        if len(keys) <= len(errors):
            raise errors[len(keys) - 1]
        return "worked"

    return work, keys


def using(tool):
    model = ScriptedModel(lambda request: " ".join(results_in(request)) or tool_call(tool.name))
    return Agent("desk", model_client=model, tools=[tool])


@pytest.mark.parametrize("status", [408, 429, 500, 503, 529])
async def test_a_turn_is_taken_again_and_no_tool_is(scripted, run, add, results, status):
    script = [http(status), tool_call("add", a=1, b=2), http(status), http(status), "Three."]
    agent = scripted("desk", script, tools=[add], retry=QUICK)
    result = await run(agent, add, progress=True)
    assert (result.output, results(agent)) == ("Three.", ["3"])
    assert [m.role for m in agent.asked[-1].messages] == ["user", "assistant", "tool"]
    events = [e.event for e in result.events if isinstance(getattr(e, "event", 0), RetryEvent)]
    assert [event.attempt for event in events] == [1, 1, 2]
    assert all(0 < event.delay <= 0.02 and str(status) in event.reason for event in events)


async def test_agents_retry_unless_told_not_to(scripted, run):
    assert (await run(scripted("desk", [http(500), "Hello."]))).output == "Hello."
    with pytest.raises(NodeFaultError) as raised:
        await run(scripted("desk", [http(500), "Hello."], retry=None))
    assert raised.value.report.retryable


@pytest.mark.parametrize("error", [http(400), http(401), OUT_OF_QUOTA, ValueError("Bug.")])
async def test_a_failure_that_will_not_pass_is_not_retried(scripted, run, error):
    agent = scripted("desk", [error, "Hello."], retry=QUICK)
    with pytest.raises(NodeFaultError):
        await run(agent)
    assert len(agent.asked) == 1


async def test_tries_do_not_use_up_turns(scripted, run):
    agent = scripted("desk", [*[http(500)] * 3, "Hello."], retry=QUICK, budget=Budget(max_turns=1))
    assert (await run(agent)).output == "Hello."


@pytest.mark.parametrize(
    ("policy", "tries"),
    [(Retry(3, 0.01), 3), (Retry(1), 1), (Retry(None, 500, 500, give_up_after=0.05), 2)],
)
async def test_the_seam_sees_a_failure_once_retrying_is_over(scripted, run, policy, tries):
    agent = scripted("desk", lambda request: http(500), retry=policy)
    agent.on_node_error(lambda ctx, report: f"{report.details['status_code']} {len(agent.asked)}")
    assert (await run(agent)).output == f"500 {tries}"


async def test_retry_after_is_honoured_beyond_the_longest_delay(client, scripted):
    agent = scripted("desk", [http(429, retry_after="437")], retry=QUICK)
    async with Worker(client, [agent]):
        handle = await client.agent("desk").start("Go.", progress=True)
        assert (await first_progress(handle, RetryEvent)).event.delay == pytest.approx(437, abs=1)


async def test_a_retry_after_beyond_the_patience_faults_at_once(scripted, run):
    with pytest.raises(NodeFaultError) as raised:
        await run(scripted("desk", [http(429, retry_after="3600")]))
    assert raised.value.report.details["retry_after"] == 3600


@pytest.mark.parametrize("ending", [FaultTypes.RUN_CANCELLED, FaultTypes.DEADLINE_EXCEEDED])
async def test_a_wait_holds_no_slot_and_ends_with_its_run(client, scripted, ending):
    agent = scripted("desk", [http(500), "Served."], retry=SLOW)
    async with Worker(client, [agent], max_workers=1):
        deadline = 2 if ending == FaultTypes.DEADLINE_EXCEEDED else None
        waiting = await client.agent("desk").start("Go.", deadline=deadline, progress=True)
        await first_progress(waiting, RetryEvent)
        assert await output_of(await client.agent("desk").start("Go.")) == "Served."
        if not deadline:
            await waiting.cancel()
        assert (await fault_of(waiting)).error_type == ending


async def test_a_wait_survives_a_kill(broker, client, doomed, scripted):
    agent = scripted("desk", [http(500), "Hello."], retry=SLOW)
    async with doomed([agent]):
        handle = await client.agent("desk").start("Go.", progress=True)
        await first_progress(handle, RetryEvent)
    now = broker.now
    broker.now = lambda: now() + 500
    async with Worker(client, [agent]):
        assert await output_of(handle) == "Hello."
    assert len(agent.asked) == 2


async def test_a_backlog_waits_while_single_requests_probe(client, scripted):
    in_flight, most_in_flight, refusals = set(), [], 6
    first_four = asyncio.Barrier(4)

    async def respond(request):
        in_flight.add(token := object())
        most_in_flight.append(len(in_flight))
        is_refused = len(most_in_flight) <= 4 + refusals
        await (first_four.wait() if len(most_in_flight) <= 4 else asyncio.sleep(0.01))
        in_flight.remove(token)
        return http(429) if is_refused else "Served."

    busy, other = scripted("busy", respond, retry=QUICK), scripted("other", lambda request: "Fine.")
    handles = [await client.agent("busy").start("Go.") for _ in range(60)]
    async with Worker(client, [busy, other], max_workers=4):
        assert await output_of(await client.agent("other").start("Go.")) == "Fine."
        assert {await output_of(handle) for handle in handles} == {"Served."}
    assert most_in_flight[4 : 4 + refusals] == [1] * refusals
    assert len(most_in_flight) == 60 + 4 + refusals


async def test_a_tool_is_tried_again_under_one_key_and_the_caller_hears(client):
    errors = OSError("Down."), NodeFaultError("bank.busy", retryable=True)
    work, keys = flaky(*errors, retry=QUICK, repeat_safe=False)
    async with Worker(client, [using(work), work]):
        handle = await client.agent("desk").start("Go.", progress=True)
        assert await output_of(handle) == "worked"
        events = [progress.event for progress in await progress_of(handle, RetryEvent)]
    assert [(e.attempt, e.reason) for e in events] == [(1, "OSError: Down."), (2, "bank.busy")]
    assert keys == keys[:1] * 3


@pytest.mark.parametrize(
    ("error", "options"), [(OSError(), {}), (NodeFaultError("bank.declined"), {"retry": QUICK})]
)
async def test_a_tool_is_not_tried_again_unasked(run, error, options):
    work, keys = flaky(error, **options)
    with pytest.raises(NodeFaultError):
        await run(using(work), work)
    assert len(keys) == 1


async def test_a_tools_timeout_covers_its_waits(run):
    work, _ = flaky(OSError(), retry=SLOW, timeout=0.2)
    with pytest.raises(NodeFaultError) as raised:
        await run(using(work), work)
    assert raised.value.report.error_type == FaultTypes.DEADLINE_EXCEEDED


async def test_a_runs_later_call_waits_behind_one_that_retries(client, scripted):
    order = []

    @agent_tool(retry=QUICK)
    async def work(number: int) -> int:
        order.append(number)
        return 1 // (len(order) > 2)

    script = [[tool_call("work", number=1), tool_call("work", number=2)], "Done."]
    async with Worker(client, [scripted("desk", script, tools=[work]), work], max_workers=4):
        await client.agent("desk").start("Go.")
        await eventually(lambda: len(order) == 4)
    assert order == [1, 1, 1, 2]


@pytest.mark.parametrize(
    "options", [{"attempts": 0}, {"first_delay": None}, {"max_delay": -1}, {"give_up_after": "1"}]
)
def test_a_policy_that_makes_no_sense_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Retry(**options)


def test_a_count_is_no_policy(scripted):
    with pytest.raises(TypeError, match=r"Retry\(attempts=3\)"):
        scripted("desk", [], retry=3)

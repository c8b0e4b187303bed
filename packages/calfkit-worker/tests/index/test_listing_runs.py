import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from calfkit import (
    Allow,
    ClientClosedError,
    FaultTypes,
    Handoff,
    Interactive,
    Messaging,
    Pricing,
    Retry,
    Sleep,
    Worker,
    agent_tool,
    consumer,
)
from calfkit.events import Usage
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters, replay
from harness import eventually
from harness.control import consult, fault_of, hand_off, neighbour, output_of, pending, produce


def ids(runs):
    return [run.correlation_id for run in runs]


async def finish(client, run, prompt="Hello", agent="desk"):
    handle = await client.agent(agent).start(prompt, correlation_id=run)
    await (fault_of if prompt.startswith("Fail") else output_of)(handle)


async def test_a_finished_run_is_there_at_once_for_any_client(desk, refund, hold):
    hold.release()
    before = datetime.now(UTC) - timedelta(milliseconds=1)
    async with MemoryMesh(desk(tools=[refund], pricing=Pricing(3, 15)), refund) as client:
        assert await client.runs.list() == []
        result = await client.agent("desk").execute("Hello")
        async with neighbour(client) as other:
            [run] = await other.runs.list()
        assert await client.runs.get(result.correlation_id) == run
        assert await client.runs.get("another") is None
    assert (run.correlation_id, run.agent) == (result.correlation_id, "desk")
    assert (run.status, run.waiting_for, run.error_type) == ("completed", (), None)
    assert before <= run.started_at <= run.ended_at <= datetime.now(UTC)
    assert run.usage == result.usage and run.usage.cost_usd > 0


async def test_filters_combine_and_the_newest_come_first_however_old(desk, skip):
    async with MemoryMesh(desk(), desk("other")) as client:
        for n, age in enumerate([20 * 86400, 86400, 3600, 90, 1]):
            await finish(client, f"ok-{n}")
            skip(client, 0.01)
            await finish(client, f"bad-{n}", "Fail", "other" if n % 2 else "desk")
            skip(client, age)
        everything = [f"{kind}-{n}" for n in range(4, -1, -1) for kind in ("bad", "ok")]
        since = (await client.runs.get("bad-2")).started_at
        for filters, expected in [
            ({}, everything),
            ({"limit": 3}, everything[:3]),
            ({"limit": None, "status": "failed"}, everything[::2]),
            ({"status": "failed", "agent": "other"}, ["bad-3", "bad-1"]),
            ({"status": "completed", "limit": 4}, everything[1:8:2]),
            ({"since": since}, everything[:5]),
            ({"since": since.timestamp(), "agent": "desk"}, ["bad-4", "ok-4", "ok-3", "bad-2"]),
            ({"since": timedelta(minutes=5)}, everything[:4]),
            ({"status": "waiting"}, []),
            ({"agent": "nobody"}, []),
        ]:
            async with neighbour(client) as cold:
                assert ids(await cold.runs.list(**filters)) == expected, filters
            assert ids(await client.runs.list(**filters)) == expected, filters
        async with neighbour(client) as cold:
            assert (await cold.runs.get("ok-0")).status == "completed"


async def test_status_follows_a_run_through_its_waits(scripted, refund, hold, until):
    first, last = type(hold)(), type(hold)()
    billing = scripted(
        "billing", [tool_call("refund"), "Paid."], tools=[refund], permission=Interactive()
    )
    script = [first.then(consult("billing")), last.then("Done.")]
    desk = scripted("desk", script, peers=[Messaging("billing")])
    async with MemoryMesh(desk, billing, refund) as client:
        handle = await client.agent("desk").start("Go.", correlation_id="run")
        run = await until(client, "run", status="running")
        assert (run.ended_at, run.usage) == (None, Usage())
        assert await client.runs.list(status="running") == [run]
        first.release()

        run = await until(client, "run", waiting_for=("agent billing", "approval of refund"))
        assert await client.runs.list(status="running") == []
        assert await client.runs.list(status="waiting") == [run]
        [approval] = await pending(client)
        await client.approvals.resolve(approval.id, Allow())
        await until(client, "run", status="waiting", waiting_for=("agent billing", "tool refund"))
        hold.release()

        await last.reached()
        later = await until(client, "run", status="running", waiting_for=())
        assert later.usage.input_tokens >= run.usage.input_tokens > 0
        last.release()
        await output_of(handle)
        assert ids(await client.runs.list()) == ["run"]


async def test_only_the_calls_that_are_still_out_are_waited_for(scripted, refund, add, until):
    turn = [tool_call("add", a=1, b=2), tool_call("refund"), tool_call("nonsense")]
    async with MemoryMesh(scripted("desk", [turn], tools=[add, refund]), add, refund) as client:
        await client.agent("desk").send("Go.", correlation_id="run")
        await until(client, "run", waiting_for=("tool refund",))
        await client.cancel("run")
        run = await until(client, "run", status="cancelled", waiting_for=())
        assert run.error_type == FaultTypes.RUN_CANCELLED
        assert await client.runs.list(status="failed") == []


async def test_a_tool_that_waits_to_retry_is_named(scripted, until):
    @agent_tool(retry=Retry(first_delay=60))
    async def flaky() -> str:
        raise ConnectionError("down")

    async with MemoryMesh(scripted("desk", [tool_call("flaky")], tools=[flaky]), flaky) as client:
        await client.agent("desk").send("Go.", correlation_id="run")
        await until(client, "run", waiting_for=("tool flaky", "retry of flaky"))


async def test_a_delay_and_a_sleep_are_named(scripted, until):
    @agent_tool
    async def remind() -> Sleep:
        return Sleep(3600, "It is time.")

    mesh = MemoryMesh(scripted("desk", [tool_call("remind"), "Done."], tools=[remind]), remind)
    async with mesh as client:
        await client.agent("desk").send("Go.", correlation_id="run", delay=60)
        await until(client, "run", status="waiting", waiting_for=("sleep of desk",))
        await mesh.advance(61)
        await until(client, "run", waiting_for=("tool remind", "sleep of remind"))
        await mesh.advance(3600)
        await until(client, "run", status="completed")


async def test_a_run_that_is_handed_off_stays_its_first_agents(scripted, desk, until):
    triage = scripted("triage", [hand_off("desk")], peers=[Handoff("desk")])
    async with MemoryMesh(triage, desk()) as client:
        result = await client.agent("triage").execute("Hello")
        [run] = await client.runs.list()
    assert (run.agent, run.status, run.usage) == ("triage", "completed", result.usage)


async def test_triggered_and_chained_runs_are_listed_but_skipped_records_are_not(desk):
    seen = []

    @consumer(subscribe_topics="second")
    async def sink(ctx):
        seen.append(ctx.output)

    def prompt_from(record):
        return None if record.text() == "skip" else record.text()

    first = desk("first", subscribe_topics="in", publish_topic="first", prompt_from=prompt_from)
    second = desk("second", subscribe_topics="first", publish_topic="second")
    async with MemoryMesh(first, second, sink) as client:
        for text in b"skip", b"Hello":
            await produce(client, "in", text)
        await eventually(lambda: seen)
        runs = await client.runs.list()
        assert await client.runs.get(runs[0].correlation_id) in runs
    assert sorted((run.agent, run.status) for run in runs) == [
        ("first", "completed"),
        ("second", "completed"),
    ]
    assert len(set(ids(runs))) == 1


async def test_a_record_that_was_refused_is_failed_until_its_replay(desk, skip):
    prompts = iter([KeyError("body"), "Hello"])

    def prompt_from(record):
        if isinstance(prompt := next(prompts), Exception):
            raise prompt
        return prompt

    async with MemoryMesh(desk(subscribe_topics="in", prompt_from=prompt_from)) as client:
        await produce(client, "in", b"{}")
        [run] = await eventually(lambda: client.runs.list(status="failed"))
        assert run.error_type == FaultTypes.DELIVERY_UNDECODABLE
        skip(client, 1)
        transport = connection_of(client).transport
        await replay(transport, *await read_dead_letters(transport))
        await eventually(lambda: client.runs.list(status="completed"))
        assert ids(await client.runs.list()) == [run.correlation_id]


async def test_runs_that_end_before_their_first_step_are_listed(desk, until):
    agent = desk()
    async with MemoryMesh(desk("other")) as client:
        await client.agent("desk").send("Hello", correlation_id="stopped")
        await client.cancel("stopped")
        await client.agent("desk").send("Hello", correlation_id="late", deadline=1e-3)
        newer = b'{"v": 9, "kind": "call", "correlation_id": "newer", "frame_id": "f"}'
        await produce(client, "agent.desk.private.input", newer)
        async with Worker(client, [agent]):
            await until(client, "stopped", status="cancelled")
            await until(client, "late", status="failed", error_type=FaultTypes.DEADLINE_EXCEEDED)
            await until(client, "newer", error_type=FaultTypes.DELIVERY_UNDECODABLE)
    assert agent.asked == []


async def test_a_run_whose_answer_cannot_be_sent_has_failed(scripted, until):
    async with MemoryMesh(scripted("desk", ["x" * 700_000]), max_message_bytes=600_000) as client:
        report = await fault_of(await client.agent("desk").start("Go.", correlation_id="run"))
        await until(client, "run", status="failed", error_type=report.error_type)


async def test_namespaces_have_their_own_runs(desk):
    async with MemoryMesh(desk(), namespace="staging") as client:
        await finish(client, "run")
        async with neighbour(client, namespace="") as other:
            assert (await other.runs.list(), await other.runs.get("run")) == ([], None)
        assert ids(await client.runs.list()) == ["run"]


async def test_questions_asked_at_once_or_given_up_do_not_disturb_each_other(desk):
    async with MemoryMesh(desk()) as client:
        await finish(client, "run")
        for turns in range(12):
            async with neighbour(client) as cold:
                dropped = asyncio.create_task(cold.runs.list())
                for _ in range(turns):
                    await asyncio.sleep(0)
                dropped.cancel()
                found, run = await asyncio.gather(cold.runs.list(), cold.runs.get("run"))
                assert found == [run] and run.status == "completed"
    with pytest.raises(ClientClosedError):
        await client.runs.list()


@pytest.mark.parametrize(
    ("filters", "advice"),
    [
        ({"status": "done"}, "running, waiting, completed, failed, cancelled"),
        ({"limit": 0}, "at least 1"),
        ({"agent": "two words"}, "not a valid node name"),
        ({"since": "yesterday"}, "a datetime, a timedelta or a Unix time"),
        ({"since": float("nan")}, "a datetime, a timedelta or a Unix time"),
    ],
)
async def test_a_bad_filter_is_refused(desk, filters, advice):
    async with MemoryMesh(desk()) as client:
        with pytest.raises((ValueError, TypeError), match=advice):
            await client.runs.list(**filters)

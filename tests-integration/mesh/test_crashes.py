"""Workers that are killed, frozen, joined and stopped with runs under way."""

import asyncio
import signal

import pytest

from calfkit import FaultTypes
from harness import eventually
from harness.nodes.shop import PATIENCE, Shop, named

pytestmark = [pytest.mark.timeout(400), pytest.mark.slow_on_tansu]

SESSION_SECONDS = 3


@pytest.fixture
async def shop(broker, processes):
    quick = {"session_timeout_ms": 1000 * SESSION_SECONDS} if broker.name == "kafka" else {}
    async with Shop(broker.address, processes, **quick) as opened:
        yield opened


async def test_sigkill_loses_no_run_and_repeats_only_the_calls_in_flight(shop):
    tools, agent = await asyncio.gather(shop.process("quote", "charge"), shop.process("agent"))
    in_quote, in_charge, in_model = named("quote", 8), named("charge", 4), named("model", 8)
    fast, waiting = named("fast", 20), named("waiting", 20)
    shop.hold("quote", in_quote)
    shop.hold("charge", in_charge)
    shop.hold("agent", in_model)
    await shop.order(in_quote + in_charge + in_model, ["quote"], ["charge"])
    await shop.until_called("quote", in_quote)
    await shop.until_called("charge", in_charge)
    await shop.until_called("agent", in_model)
    await shop.order(fast, ["quote"], ["charge"])
    await shop.finish(fast)

    tools.kill()
    await shop.order(waiting, ["quote"], ["charge"])
    tools = await shop.process("quote", "charge")
    await shop.until_called("quote", in_quote, pid=tools.pid)
    await shop.finish(waiting + in_charge)

    agent.kill()
    shop.release()
    await shop.process("agent")

    assert await shop.finish() == set(in_charge)
    assert len(shop.handles) == 60
    assert shop.repeats() == {
        **{("quote", run, "0.0"): 1 for run in in_quote},
        **{("agent", run, "0"): 1 for run in in_model},
    }
    assert len({call.key for call in shop.calls("quote")}) == 60
    assert len(shop.calls("charge")) == 60
    assert len(shop.calls("agent")) == 3 * 60 + len(in_model)


async def test_owner_that_wakes_after_its_session_cannot_fork_a_run(shop):
    stale, _ = await asyncio.gather(shop.process("agent"), shop.worker("quote", "charge"))
    runs = named("run", 12)
    shop.hold("agent", runs)
    shop.hold("quote", runs)
    await shop.order(runs, ["quote"], ["charge"])
    await shop.until_called("agent", runs)

    stale.signal(signal.SIGSTOP)
    shop.release("agent")
    heir = await shop.worker("agent")
    await shop.until_called("quote", runs)
    stale.signal(signal.SIGCONT)
    # Its model now answers too, with other tickets than the ones that the tools are working on.
    await shop.until_called("agent", runs, event="ended", pid=stale.pid)
    await heir.stop()
    shop.release()

    assert not await shop.finish()
    assert shop.repeats() == {("agent", run, "0"): 1 for run in runs}
    assert {call.pid for call in shop.calls("agent") if call.place != "0"} == {stale.pid}


async def test_joining_and_sigterm_with_a_backlog_repeat_nothing(shop):
    first = await shop.process("agent", "quote", "charge", max_workers=4, seconds=0.05)
    slow = named("slow", 2)
    shop.hold("charge", slow)
    await shop.order(slow, ["charge"])
    await shop.until_called("charge", slow)
    await shop.order(named("early", 20), ["quote", "quote"], ["charge"])

    joining = asyncio.create_task(shop.worker("agent", "quote", "charge", max_workers=4))
    # The group must wait for the calls in flight, although they outlast its session timeout.
    await asyncio.wait([joining], timeout=SESSION_SECONDS + 1)
    shop.release()
    await joining
    assert not await shop.finish()

    backlog = named("late", 40)
    shop.hold("quote", backlog)
    await shop.order(backlog, ["quote"], ["charge"])
    await eventually(lambda: len(shop.calls("quote", backlog, pid=first.pid)) == 4, PATIENCE)
    first.signal(signal.SIGTERM)
    shop.release()

    assert await first.wait() == 0
    assert not await shop.finish()
    assert shop.repeats() == {}
    assert "Traceback" not in first.output


async def test_call_that_keeps_killing_its_process_is_set_aside_alone(shop):
    await shop.worker("agent")
    neighbours = named("neighbour", 8)
    shop.poison("quote", "poison")
    shop.hold("quote", [*neighbours, "poison"])
    await shop.order(["poison", *neighbours], ["quote"])

    for _ in range(2):
        doomed = shop.spawn("quote")
        await shop.until_called("quote", [*neighbours, "poison"], pid=doomed.pid)
        shop.release(run="poison")
        assert await doomed.wait() == -signal.SIGKILL
        shop.hold("quote", ["poison"])
    shop.release()
    assert await shop.spawn("quote").wait(PATIENCE) == -signal.SIGKILL
    await shop.process("quote")

    await shop.finish(neighbours)
    assert "stopped answering during 3 attempts" in (await shop.handles["poison"].result()).output
    assert len(shop.calls("quote", ["poison"])) == 3
    [letter] = await shop.dead_letters()
    assert letter.cause.report.error_type == FaultTypes.DELIVERY_ABANDONED
    assert letter.cause.origin.topic == f"tool.quote_{shop.suffix}.input"
    assert b'"run":"poison"' in letter.record.value


async def test_handler_that_outlasts_max_poll_interval_runs_once(broker, processes, caplog):
    options = {"max_poll_interval_ms": 500, "session_timeout_ms": 1000 * SESSION_SECONDS}
    async with Shop(broker.address, processes, **options) as shop:
        await shop.worker("agent")
        await shop.worker("charge", seconds=2.5)
        with caplog.at_level("INFO", "aiokafka.consumer.group_coordinator"):
            await shop.order(["slow"], ["charge"])
            assert not await shop.finish()
        assert shop.repeats() == {}
        assert "Revoking" not in caplog.text


async def test_runs_go_on_after_the_broker_was_away(private_broker, processes):
    async with Shop(private_broker.address, processes, request_timeout_ms=1500) as shop:
        worker = await shop.process("agent", "quote", "charge")
        runs = named("run", 12)
        shop.hold("charge", runs)
        await shop.order(runs, ["quote"], ["charge"])
        await shop.until_called("charge", runs)

        # Tansu would come back from a restart empty, so it is frozen instead.
        restarts = private_broker.name == "kafka"
        private_broker.kill() if restarts else private_broker.pause()
        shop.release()
        await worker.wait_for("Waiting for the broker")
        await private_broker.start() if restarts else private_broker.resume()

        assert not await shop.finish()
        await shop.order(named("after", 8), ["quote"], ["charge"])
        assert not await shop.finish()
        assert shop.repeats() == {}
        assert "Traceback" not in worker.output

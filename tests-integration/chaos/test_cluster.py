"""What needs replicated topics, or the whole of a 25 s drain."""

import asyncio
import signal
import time

from harness.brokers.tansu import TansuBroker
from harness.kafka import KafkaBroker
from harness.nodes.shop import PATIENCE, Shop

STOP_BOUND = 35


async def sigterm_during_long_calls(broker, processes):
    async with Shop(broker.address, processes) as shop:
        await shop.worker("agent")
        leaving = await shop.process("quote", seconds=25)
        shop.hold("quote", ["endless"])
        await shop.order(["slow", "endless"], ["quote"])
        await shop.until_called("quote", ["slow", "endless"])
        await asyncio.sleep(3)  # The signal comes in the middle of the calls.
        leaving.signal(signal.SIGTERM)
        assert await leaving.wait(PATIENCE) == 0
        shop.release()
        await shop.worker("quote")
        await shop.finish()
        assert shop.repeats() == {("quote", "endless", "0.0"): 1}


async def stop_with_the_broker_down(broker, processes, take_down):
    async with Shop(broker.address, processes) as shop:
        worker = await shop.worker("agent", "quote")
        shop.hold("quote", ["stranded"])
        await shop.order(["stranded"], ["quote"])
        await shop.until_called("quote", ["stranded"])
        take_down()
        shop.release()
        started = time.monotonic()
        await worker.stop()
        return time.monotonic() - started


async def test_stop_is_bounded_and_leaves_the_rest_to_the_next_replica(
    cluster, tansu_broker, processes, tmp_path, say
):
    # Each of these waits out a drain, so they share the wait.
    (tmp_path / "tansu").mkdir()
    with KafkaBroker(tmp_path / "kafka") as kafka, TansuBroker(tmp_path / "tansu") as tansu:
        killed, frozen, *_ = await asyncio.gather(
            stop_with_the_broker_down(kafka, processes, kafka.kill),
            stop_with_the_broker_down(tansu, processes, tansu.pause),
            sigterm_during_long_calls(cluster, processes),
            sigterm_during_long_calls(tansu_broker, processes),
        )
    say(f"stop(): {killed:.1f} s with Kafka killed, {frozen:.1f} s with Tansu frozen\n")
    assert max(killed, frozen) < STOP_BOUND

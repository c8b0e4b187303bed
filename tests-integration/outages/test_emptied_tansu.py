"""The bundled broker keeps its records in memory, so a restart empties it."""

from contextlib import suppress

from calfkit.exceptions import MeshUnavailableError, MissingTopicsError, NodeFaultError
from harness import eventually, unique
from harness.brokers.tansu import TansuBroker
from harness.nodes.shop import Shop


async def test_worker_and_caller_serve_on_after_a_restart_has_emptied_the_broker(
    tmp_path, processes
):
    with TansuBroker(tmp_path) as broker:
        async with Shop(broker.address, processes) as shop:
            await shop.worker("agent", "quote")
            await shop.order(["before"], ["quote"])
            await shop.finish()
            await broker.restart()

            async def is_served():
                # A run that starts before the caller has noticed the loss ends in a fault.
                with suppress(MeshUnavailableError, MissingTopicsError, NodeFaultError):
                    await shop.order(runs := [unique("after")], ["quote"])
                    return not await shop.finish(runs, timeout=60)

            await eventually(is_served, 60)

"""What all the waits of one partition share."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Any

from calfkit_client.broker.clock import Clock
from calfkit_core.formats.wire import Address, SignalMessage
from calfkit_worker.contract.node import Node
from calfkit_worker.services import control
from calfkit_worker.services.outbox import Outbox
from calfkit_worker.store.journal import Journal
from calfkit_worker.tasks import Tasks


@dataclass(frozen=True)
class Waker:
    """A frame is woken by a signal on its node's own return topic.

    There it takes its turn among the replies, so a timeout that fell due while the worker was down
    does not beat an answer that came in time. No wait is stored: each follows from its frame.
    """

    node: Node
    partition: int
    journal: Journal
    outbox: Outbox
    tasks: Tasks
    now: Callable[[], float]
    clock: Clock

    def signal(self, run: str, frame_id: str, **fields: Any) -> Coroutine[Any, Any, int]:
        signal = SignalMessage(correlation_id=run, frame_id=frame_id, at=self.now(), **fields)
        address = Address(topic=self.node.topics.returns, partition=self.partition)
        return self.outbox.send(address, signal)

    async def sleep_until(self, due: float, unless: asyncio.Event) -> None:
        """This may return early, so look at the time again."""
        if due == inf:
            await unless.wait()
            return
        seconds = max(due - self.now(), 0) + 0.001
        with suppress(TimeoutError):
            # The wall clock may jump, as when a machine wakes, and the loop's own clock does not.
            async with asyncio.timeout(control.SWEEP_INTERVAL), self.clock.timeout(seconds, "wait"):
                await unless.wait()

    def signal_soon(self, run: str, frame_id: str, **fields: Any) -> None:
        self.tasks.start(self.signal(run, frame_id, **fields))

"""Tests of what takes minutes, on a broker in memory and a clock that skips every wait."""

import asyncio
from functools import wraps

from calfkit import Client, MeshUnavailableError, ProvisioningConfig
from calfkit_client.broker.transport import Trouble
from calfkit_core.exceptions import ForbiddenTopicError
from calfkit_worker.testing.transport import MemoryTransport
from harness.waiting import eventually
from simulation.loop import VirtualLoop


def in_virtual_time(test):
    """Run an async function on a loop that has no threads, so its nodes must be async too."""

    @wraps(test)
    def run(*args, **kwargs):
        errors = []
        VirtualLoop(errors.append).run(asyncio.wait_for(test(*args, **kwargs), 3600))
        assert errors == []

    return run


def virtual_now():
    return 1_800_000_000 + asyncio.get_running_loop().time()


async def within(seconds, condition):
    """`eventually`, by the loop's clock."""
    __tracebackhide__ = True
    async with asyncio.timeout(seconds):
        return await eventually(condition)


class Link(MemoryTransport):
    """One process's way to the broker, which a test can cut or restrict."""

    def __init__(self, broker, **options):
        super().__init__(broker, **options)
        self.forbidden = set()
        """Topics that it may not write."""
        self.journal_error = None

    def client(self, provisioning=True, **options):
        return Client(self, provisioning=ProvisioningConfig(enabled=provisioning), **options)

    def cut(self, *, is_stuck=False):
        self.reported = [Trouble("The broker does not answer.", is_stuck)]

    def restore(self):
        self.reported = []

    async def travel(self):
        await asyncio.sleep(0.5 if self.reported else 0)
        if self.reported:
            raise MeshUnavailableError("The broker does not answer.")

    async def send(self, topic, *args, **options):
        if topic in self.forbidden:
            raise ForbiddenTopicError([topic], "This user may not write to it.")
        return await super().send(topic, *args, **options)

    async def append(self, partition, records):
        if self.journal_error:
            raise self.journal_error
        return await super().append(partition, records)

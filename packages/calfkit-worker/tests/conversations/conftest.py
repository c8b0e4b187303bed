from contextlib import asynccontextmanager

import pytest

from calfkit import Client, ProvisioningConfig, Worker
from calfkit_worker.runtime import host
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.testing.transport import MemoryTransport
from harness.talk import Desk


@pytest.fixture
def broker():
    return MemoryBroker()


@pytest.fixture
async def client(broker):
    provisioning = ProvisioningConfig(enabled=True, num_partitions=2)
    async with Client(MemoryTransport(broker), provisioning=provisioning) as client:
        yield client


@pytest.fixture
def chat(client):
    return client.agent("desk").conversation("ada")


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
def doomed(broker, client, monkeypatch):
    """Serves nodes until the block ends, and leaves their journals as a SIGKILL would."""

    @asynccontextmanager
    async def doomed(nodes):
        with monkeypatch.context() as patch:
            patch.setattr(host, "DRAIN_SECONDS", 0)
            async with Worker(client, nodes):
                yield
                ends = {p: log.end for p, log in broker.logs.items() if ".journal." in p.topic}
        for partition, end in ends.items():
            log = broker.logs[partition]
            log.records[:], log.end = [r for r in log.records if r.offset < end], end

    return doomed

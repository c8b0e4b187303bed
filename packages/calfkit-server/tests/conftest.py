import pytest

from calfkit.testing import MemoryMesh
from harness.served import Server, Shop


@pytest.fixture
async def shop():
    return Shop()


@pytest.fixture
async def client(shop):
    async with MemoryMesh(*shop.nodes) as client:
        yield client
        shop.release.set()


@pytest.fixture
async def served(client):
    async with Server(client) as server:
        yield server


@pytest.fixture
async def replica(client):
    """Another server of the same mesh, which shares nothing with the first but the broker."""
    async with Server(client) as server:
        yield server

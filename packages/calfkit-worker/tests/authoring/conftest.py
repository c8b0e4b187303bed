import pytest

from calfkit.testing import MemoryMesh


@pytest.fixture
async def client():
    """A client of a mesh in memory, for a test that starts its own workers."""
    async with MemoryMesh() as client:
        yield client

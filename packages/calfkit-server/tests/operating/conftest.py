from contextlib import AsyncExitStack

import pytest

from calfkit.testing import MemoryMesh
from harness.served import Server


@pytest.fixture
async def serve():
    """Serves other nodes than the shop's."""
    async with AsyncExitStack() as stack:

        async def serve(*nodes, **options):
            client = await stack.enter_async_context(MemoryMesh(*nodes, **options))
            return await stack.enter_async_context(Server(client))

        yield serve


@pytest.fixture
def get():
    async def get(server, path, login="olga", **query):
        reply = await server[login].get(f"/api/{path}", params=query)
        assert reply.status_code == 200, reply.text
        return reply.json()

    return get

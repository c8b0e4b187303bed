from contextlib import ExitStack

import pytest

from harness.toolboxes import KINDS, Server


@pytest.fixture(scope="session")
def shared_servers(tmp_path_factory):
    with ExitStack() as stack:
        yield {k: stack.enter_context(Server(k, tmp_path_factory.mktemp(k))) for k in KINDS}


@pytest.fixture
async def server(request, shared_servers):
    """A running server, by default `http-2`. Parametrize it indirectly for others."""
    server = shared_servers[getattr(request, "param", "http-2")]
    server.reset()
    await server.start()
    return server


@pytest.fixture
async def own_server(request, tmp_path):
    """The same, for a test that kills it."""
    with Server(request.param, tmp_path) as server:
        await server.start()
        yield server

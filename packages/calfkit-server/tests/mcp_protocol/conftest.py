from contextlib import asynccontextmanager

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

from harness.served import Balancer


@pytest.fixture(params=["2026-07-28", "2025-11-25"])
def version(request):
    return request.param


@pytest.fixture
def host(version):
    """Connects the SDK's client for a login, to a server or a `Balancer`."""

    @asynccontextmanager
    async def connect(to, login="ada", path="/mcp", **options):
        balancer = to if isinstance(to, Balancer) else Balancer(to)
        headers = {"Authorization": f"Bearer {login}"}
        http = httpx2.AsyncClient(transport=balancer, headers=headers, timeout=60, trust_env=False)
        transport = streamable_http_client(balancer.servers[0].url + path, http_client=http)
        mode = "legacy" if version < "2026" else "auto"
        async with http, mcp.Client(transport, mode=mode, **options) as client:
            assert client.protocol_version == version
            yield client

    return connect

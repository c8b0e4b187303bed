from contextlib import AsyncExitStack

import httpx2
import pytest
from openai import AsyncOpenAI

from harness.served import Balancer


@pytest.fixture
async def sdk():
    """Gives OpenAI's own client for a login, at a server or a `Balancer`."""
    async with AsyncExitStack() as stack:

        def connect(to, login="ada", **options):
            transport = to if isinstance(to, Balancer) else Balancer(to)
            http = httpx2.AsyncClient(transport=transport, trust_env=False)
            url = f"{transport.servers[0].url}/v1"
            client = AsyncOpenAI(base_url=url, api_key=login, http_client=http, **options)
            stack.push_async_callback(client.close)
            return client

        yield connect

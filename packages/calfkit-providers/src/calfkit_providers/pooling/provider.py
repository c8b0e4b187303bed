"""Gives a pydantic-ai provider a quicker pool of connections, for as long as it is entered."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import Any, Self
from urllib.request import getproxies

from pydantic_ai.models import create_async_httpx2_client
from pydantic_ai.providers import Provider


class Pooled(Provider[Any]):
    """Outside `async with`, nothing would close such a pool. Nor does it go through a proxy."""

    @property
    def client(self) -> Any:
        with suppress(RuntimeError, KeyError):
            return self._clients[asyncio.get_running_loop()]
        return super().client  # type: ignore[safe-super]

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        loop = asyncio.get_running_loop()
        self._entries[loop] += 1
        if loop not in self._clients and not getproxies().keys() & {"http", "https", "all"}:
            from calfkit_providers.pooling.transport import (
                AiohttpTransport,  # It is slow to import.
            )

            pool = create_async_httpx2_client(transport=AiohttpTransport())
            self._clients[loop] = self.client.with_options(http_client=pool)
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        loop = asyncio.get_running_loop()
        self._entries -= Counter([loop])
        try:
            if loop not in self._entries and (client := self._clients.pop(loop, None)):
                await client.close()
        finally:
            await super().__aexit__(*exc_info)

    @cached_property
    def _clients(self) -> dict[asyncio.AbstractEventLoop, Any]:
        return {}

    @cached_property
    def _entries(self) -> Counter[asyncio.AbstractEventLoop]:
        return Counter()

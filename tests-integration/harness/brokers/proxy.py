"""Proxies on loopback, between clients and the test's own brokers, that fail as networks do."""

import asyncio
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from dataclasses import dataclass

_LOOPBACK = "127.0.0.1"


@dataclass(eq=False)
class _Connection:
    last_request: int | None = None
    """Kafka's API key."""
    is_forgotten: bool = False


class Proxy:
    """Passes connections from `port` on to `target`, while it is entered."""

    def __init__(self, port, target):
        self.port, self.target = port, target

    async def __aenter__(self):
        self._connections, self._tasks = set(), set()
        self._is_up = asyncio.Event()
        self._is_up.set()
        self._server = await asyncio.start_server(self._accept, _LOOPBACK, self.port)
        return self

    async def __aexit__(self, *exc_info):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def forget(self, requests=None):
        """As a NAT does: open connections go silent for good, and new ones work.

        With `requests`, only those whose last request had one of these API keys. Returns how many.
        """
        chosen = [c for c in self._connections if requests is None or c.last_request in requests]
        for connection in chosen:
            connection.is_forgotten = True
        return len(chosen)

    @contextmanager
    def cut(self):
        """Nothing passes. As with TCP, what was sent meanwhile arrives afterwards."""
        self._is_up.clear()
        try:
            yield
        finally:
            self._is_up.set()

    def _accept(self, reader, writer):
        task = asyncio.create_task(self._serve(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, from_client, to_client):
        connection, writers = _Connection(), [to_client]
        self._connections.add(connection)
        try:
            with suppress(OSError):
                from_broker, to_broker = await asyncio.open_connection(_LOOPBACK, self.target)
                writers.append(to_broker)
                await asyncio.gather(
                    self._pass(connection, from_client, to_broker, is_request=True),
                    self._pass(connection, from_broker, to_client, is_request=False),
                )
        finally:
            self._connections.remove(connection)
            for writer in writers:
                writer.close()

    async def _pass(self, connection, reader, writer, *, is_request):
        with suppress(OSError, EOFError):
            while size := await reader.readexactly(4):
                message = await reader.readexactly(int.from_bytes(size))
                if is_request:
                    connection.last_request = int.from_bytes(message[:2])
                await self._is_up.wait()
                if not (connection.is_forgotten or writer.is_closing()):
                    writer.write(size + message)
        await self._is_up.wait()
        if not connection.is_forgotten:
            writer.close()


class Route(AsyncExitStack):
    """A proxy for each broker. A client that is given `address` uses no other way."""

    def __init__(self, proxies):
        super().__init__()
        self.proxies = list(proxies)
        self.address = ",".join(f"{_LOOPBACK}:{proxy.port}" for proxy in self.proxies)

    async def __aenter__(self):
        for proxy in self.proxies:
            await self.enter_async_context(proxy)
        return self

    def forget(self, requests=None):
        return sum(proxy.forget(requests) for proxy in self.proxies)

    @contextmanager
    def cut(self):
        with ExitStack() as cuts:
            for proxy in self.proxies:
                cuts.enter_context(proxy.cut())
            yield

"""Carries an SDK's requests with aiohttp.

httpx's own pool looks at every connection for each request, and keeps only 100 of them alive. The
SDKs offer aiohttp too, but their adapter reports a dropped connection as a timeout.
"""

import asyncio
import io
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import aiohttp
import httpx2
from aiohttp.http import HttpProcessingError
from yarl import URL

# These two are as in httpx.
_IDLE_SECONDS = 5.0
_HEADER_BYTES = 100 * 1024
_WRITTEN_AT_ONCE = 1024 * 1024

_ERRORS: dict[type[Exception], type[httpx2.TransportError]] = {
    aiohttp.ConnectionTimeoutError: httpx2.ConnectTimeout,
    TimeoutError: httpx2.ReadTimeout,
    aiohttp.ClientConnectorError: httpx2.ConnectError,
    aiohttp.ClientOSError: httpx2.ReadError,
    aiohttp.ClientError: httpx2.RemoteProtocolError,
    HttpProcessingError: httpx2.RemoteProtocolError,
    OSError: httpx2.ReadError,
}


class AiohttpTransport(httpx2.AsyncBaseTransport):
    """It belongs to the event loop in which it is made. Only a worker's slots limit its pool."""

    def __init__(self) -> None:
        tls = httpx2.create_ssl_context()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=tls),
            cookie_jar=aiohttp.DummyCookieJar(),  # httpx sees to cookies, encodings and redirects.
            auto_decompress=False,
            max_line_size=_HEADER_BYTES,
            max_field_size=_HEADER_BYTES,
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, body, timeouts = request.url, await request.aread(), request.extensions["timeout"]
        phases = [timeouts[phase] for phase in ("connect", "write", "read")]
        with _as_httpx_errors():
            # aiohttp does not time the writing, and a server may never read.
            async with asyncio.timeout(None if None in phases else sum(phases)):
                response = await self._session.request(
                    request.method,
                    URL(f"{url.scheme}://{(url.netloc + url.raw_path).decode()}", encoded=True),
                    headers=request.headers.multi_items(),
                    data=io.BytesIO(body) if len(body) > _WRITTEN_AT_ONCE else body or None,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(connect=phases[0], sock_read=phases[2]),
                )
        headers = list(response.raw_headers)
        return httpx2.Response(response.status, headers=headers, stream=_Body(response))

    async def aclose(self) -> None:
        await self._session.close()


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_httpx_errors():
            while chunk := await self._response.content.readany():
                yield chunk

    async def aclose(self) -> None:
        self._response.release()  # Unless it was read to its end, this drops the connection.


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    try:
        yield
    except tuple(_ERRORS) as error:
        kind = next(ours for theirs, ours in _ERRORS.items() if isinstance(error, theirs))
        # Some of aiohttp's errors hold the request, with its key.
        said = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
        raise kind(said) from None

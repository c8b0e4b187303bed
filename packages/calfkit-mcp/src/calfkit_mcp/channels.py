"""The SDK's two transports, with the signs of trouble that it does not pass on."""

import asyncio
import json
import os
import re
import shutil
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, TextIO

import anyio
import httpx2
import mcp
from mcp.client import Transport
from mcp.client.streamable_http import streamable_http_client

from calfkit_core.logs import get_logger
from calfkit_mcp.parameters import (
    ServerParameters,
    StdioServerParameters,
    StreamableHttpParameters,
)
from calfkit_mcp.redaction import Secrets

logger = get_logger("mcp")

_LINES_KEPT = 5
_CHARS_KEPT_OF_A_LINE = 300


class TooManyRequestsError(httpx2.RequestError):
    """HTTP 429. The SDK makes it the cause of that one request's `ConnectionClosedError`."""

    def __init__(self, headers: httpx2.Headers) -> None:
        super().__init__("It gets too many requests")
        seconds = headers.get("retry-after", "")
        self.retry_after = float(seconds) if re.fullmatch(r"[0-9]{1,9}", seconds) else None


class Channel:
    """Carries one session. It calls `on_doubt` when the server may have gone."""

    def __init__(self, toolbox: str, secrets: Secrets, on_doubt: Callable[[], None]) -> None:
        self._toolbox = toolbox
        self._secrets = secrets
        self._on_doubt = on_doubt
        self._stderr: deque[str] = deque(maxlen=_LINES_KEPT)
        self.refusal = ""
        """A sentence on the last HTTP status, if that was an error."""

    @property
    def last_words(self) -> str:
        return f"Its stderr ended with {list(self._stderr)}." if self._stderr else ""

    def open(self, parameters: ServerParameters) -> Transport:
        if isinstance(parameters, StdioServerParameters):
            return self._stdio(parameters)
        return self._http(parameters)

    @asynccontextmanager
    async def _stdio(self, parameters: StdioServerParameters) -> AsyncIterator[Any]:
        program = _program(parameters)
        relayed, incoming = anyio.create_memory_object_stream[Any]()

        async def relay(messages: Any) -> None:
            # The SDK tells only requests in flight that the output has ended.
            with relayed, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                async for message in messages:
                    await relayed.send(message)
            self._on_doubt()

        with relayed, incoming:
            async with (
                self._logged_pipe(parameters.encoding) as stderr,
                mcp.stdio_client(program, stderr) as (messages, outgoing),
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(relay, messages)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()

    @asynccontextmanager
    async def _logged_pipe(self, encoding: str) -> AsyncIterator[TextIO]:
        lines = asyncio.StreamReader()
        read_end, write_end = os.pipe()
        with os.fdopen(read_end, "rb", 0) as source, os.fdopen(write_end, "w") as sink:
            pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(lines), source
            )
            with closing(pipe):
                reading = asyncio.create_task(self._log(lines, encoding))
                try:
                    yield sink
                finally:
                    sink.close()
                    with anyio.CancelScope(shield=True):
                        # A child of the server may hold the pipe open for ever.
                        await asyncio.wait([reading], timeout=1)

    async def _log(self, lines: asyncio.StreamReader, encoding: str) -> None:
        while not lines.at_eof():
            with suppress(ValueError):  # A line over the reader's limit is dropped.
                line = (await lines.readline()).decode(encoding, "replace").strip()
                if line := self._secrets.hide(line):
                    logger.info("The server of %r wrote %r", self._toolbox, line)
                    self._stderr.append(line[:_CHARS_KEPT_OF_A_LINE])

    @asynccontextmanager
    async def _http(self, parameters: StreamableHttpParameters) -> AsyncIterator[Any]:
        async def on_request(request: httpx2.Request) -> None:
            # Before the 2026 protocol, a GET opens the stream of notifications, or reopens it.
            if request.method == "GET":
                self._on_doubt()

        async def on_response(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                status = f"Its last answer was HTTP {response.status_code}."
                self.refusal = status if response.is_error else ""
                # The SDK would give the caller an error that does not tell the status.
                if response.status_code == 429 and _is_about_tools(response.request):
                    raise TooManyRequestsError(response.headers)

        async with (
            httpx2.AsyncClient(
                headers=parameters.headers,
                auth=parameters.auth,
                # A stream may be silent for hours. Each request has a timeout of its own.
                timeout=httpx2.Timeout(parameters.timeout, read=None),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
                event_hooks={"request": [on_request], "response": [on_response]},
            ) as http,
            streamable_http_client(
                parameters.url,
                http_client=http,
                max_sse_event_size=None,  # The limit on a reply is the broker's, as for any tool.
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


def _is_about_tools(request: httpx2.Request) -> bool:
    with suppress(ValueError, KeyError):  # It may be a request for a token.
        return json.loads(request.content)["method"] in ("tools/call", "tools/list")
    return False


def _program(parameters: StdioServerParameters) -> mcp.StdioServerParameters:
    command = os.path.expanduser(parameters.command)
    if " " in command and not parameters.args and not shutil.which(command):
        raise FileNotFoundError("No such program. Give its arguments apart, in args=[...]")
    return mcp.StdioServerParameters(
        command=command,
        args=parameters.args,
        env=parameters.env,
        cwd=parameters.cwd and os.path.expanduser(parameters.cwd),
        encoding=parameters.encoding,
    )

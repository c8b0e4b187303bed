"""One connection to a server, from its handshake until it is of no more use."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import mcp
from mcp.client import IncomingMessage
from mcp.client.subscriptions import SubscriptionLost
from mcp.types import CallToolResult, Implementation, Tool, ToolListChangedNotification

from calfkit_core.version import __version__
from calfkit_mcp.channels import Channel, TooManyRequestsError
from calfkit_mcp.listing import Listing
from calfkit_mcp.parameters import ServerParameters, StdioServerParameters
from calfkit_mcp.redaction import Secrets

_PROGRAM_START_SECONDS = 60.0
_CHECK_INTERVAL = 30.0
_SHORTEST_CHECK_INTERVAL = 0.1
_RELISTEN_SECONDS = 1.0


class Session:
    """Listing the tools is also the check that the server is there: it works on every version.

    `on_doubt` says that a check is due, and `on_tools` that one has passed.
    """

    def __init__(
        self,
        toolbox: str,
        parameters: ServerParameters,
        secrets: Secrets,
        on_doubt: Callable[["Session"], None],
        on_tools: Callable[["Session", list[Tool]], None],
    ) -> None:
        self.was_open = False
        self.ended = asyncio.Event()
        """It takes no more calls. Those in flight may still finish."""
        self._parameters = parameters
        self._secrets = secrets
        self._on_doubt = on_doubt
        self._on_tools = on_tools
        self.channel = Channel(toolbox, secrets, self.doubt)
        self._listing = Listing(toolbox)
        self._error: BaseException | None = None
        self._check_due = asyncio.Event()
        self._calls = 0
        self._idle = asyncio.Event()
        self._scope = anyio.CancelScope()
        is_program = isinstance(parameters, StdioServerParameters)
        self._start_seconds = _PROGRAM_START_SECONDS if is_program else parameters.timeout

    @property
    def problem(self) -> str:
        """Why it ended."""
        error = self._error
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, mcp.ConnectionClosedError):
            error = error.__cause__ or error
        if error is None or isinstance(error, TimeoutError):
            reason = "It did not answer in time"
        else:
            reason = self._secrets.hide(str(error))[:500] or type(error).__name__
        words = f"{reason.rstrip('.')}. {self.channel.refusal}".split()
        return " ".join(word if word.isprintable() else repr(word) for word in words)

    async def run(self) -> None:
        """The SDK holds cancel scopes, so this one task both opens and closes it."""
        self._scope.deadline = anyio.current_time() + self._start_seconds
        try:
            with self._scope:
                self._client = mcp.Client(
                    self.channel.open(self._parameters),
                    client_info=Implementation(name="calfkit", version=__version__),
                    message_handler=self._on_message,
                    middleware=[self._listing.repair],
                    cache=None,
                    # Nobody is promised the output schema, and by then the tool has had its effect.
                    validate_tool_results=False,
                )
                async with self._client, anyio.create_task_group() as tasks:
                    tasks.start_soon(self._listen)
                    await self._serve()
        except Exception as error:
            self._error = self._error or error
        finally:
            self.ended.set()

    def close(self) -> None:
        """Under a cancelled scope the SDK still ends the session, and bounds each of its waits."""
        self._scope.cancel()

    def doubt(self) -> None:
        self._check_due.set()
        self._on_doubt(self)

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        self._calls += 1
        self._idle.clear()
        try:
            return await self._client.call_tool(name, arguments)
        finally:
            self._calls -= 1
            if not self._calls:
                self._idle.set()

    async def _serve(self) -> None:
        try:
            await self._keep_checking()
        except Exception as error:
            self._error = error
        if self.was_open:  # Otherwise it ends once it is closed, when its last words are known.
            self.ended.set()
        if self._calls:
            await self._idle.wait()
        self.close()

    async def _keep_checking(self) -> None:
        tools: list[Tool] = []
        while True:
            self._check_due.clear()
            # A server that does one thing at a time answers only after the call that it is in.
            busy_for = self._parameters.timeout if self._calls else 0
            with anyio.fail_after(self._start_seconds + busy_for):
                try:
                    tools = await self._listing.read(self._client)
                except mcp.ConnectionClosedError as error:
                    # A server that only turns the check away is there, and its tools stand.
                    if not (self.was_open and isinstance(error.__cause__, TooManyRequestsError)):
                        raise
            self._scope.deadline = float("inf")
            self._on_tools(self, tools)
            self.was_open = True
            await asyncio.sleep(_SHORTEST_CHECK_INTERVAL)
            with anyio.move_on_after(_CHECK_INTERVAL):
                await self._check_due.wait()

    async def _on_message(self, message: IncomingMessage) -> None:
        if isinstance(message, ToolListChangedNotification):
            self.doubt()

    async def _listen(self) -> None:
        """From the 2026 protocol on, a server tells of changes only if it is asked to."""
        tools = self._client.server_capabilities.tools
        while self._client.session.discover_result and tools and tools.list_changed:
            pause = _CHECK_INTERVAL
            with suppress(Exception):  # If it refuses, the regular checks still find changes.
                async with self._client.listen(tools_list_changed=True) as changes:
                    pause = _RELISTEN_SECONDS
                    self.doubt()  # Nothing that was missed is replayed.
                    with suppress(SubscriptionLost):
                        async for _ in changes:
                            self.doubt()
                self.doubt()
            await asyncio.sleep(pause)

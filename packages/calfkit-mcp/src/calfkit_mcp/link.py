"""Keeps a toolbox connected to its server, through one session after another."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

import httpx2
import mcp
from mcp.types import CallToolResult, Tool

from calfkit_core.exceptions import CalfkitError
from calfkit_core.faults import ErrorReport, FaultTypes, report_exception
from calfkit_core.logs import get_logger
from calfkit_mcp.channels import TooManyRequestsError
from calfkit_mcp.parameters import ServerParameters, address_of
from calfkit_mcp.redaction import Secrets
from calfkit_mcp.session import Session

logger = get_logger("mcp")

_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 10.0
_RESTART_GRACE = 10.0
_RELIST_WAIT = 2.0


class ServerUnavailableError(CalfkitError, ConnectionError):
    """An MCP server could not be reached when its toolbox started."""


class CallFailedError(CalfkitError):
    """A call got no result. It is no `NodeFaultError`, so `on_node_error` has its chance."""

    def __init__(self, report: ErrorReport) -> None:
        super().__init__(report.message)
        self.report = report


class Link:
    """`on_tools` is given the server's tools whenever they change, and `None` while it is down."""

    def __init__(
        self,
        toolbox: str,
        parameters: ServerParameters,
        on_tools: Callable[[list[Tool] | None], None],
    ) -> None:
        self.secrets = Secrets(parameters)
        self._toolbox = toolbox
        self._parameters = parameters
        self._on_tools = on_tools
        self._server = f"The MCP server of {toolbox!r}"
        self._tools: list[Tool] | None = None
        self._session: Session | None = None
        self._running: dict[asyncio.Task[None], Session] = {}
        self._withdrawal: asyncio.TimerHandle | None = None
        self._problem = ""
        self._settled = asyncio.Event()
        """Clear while it is not known whether the server is up. Calls wait for the verdict."""
        self._wanted = asyncio.Event()
        """A call is waiting, so the next attempt is made at once."""

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[Self]:
        with self.secrets.out_of_library_logs():
            first = self._open()
            keeping = asyncio.create_task(self._keep_connected(first))
            try:
                await self._settled.wait()
                if not first.was_open:
                    address = self.secrets.hide(address_of(self._parameters))
                    message = f"{self._server} ({address!r}) cannot be used. {_account(first)}"
                    raise ServerUnavailableError(message)
                yield self
            finally:
                keeping.cancel()
                self._cancel_withdrawal()
                for session in self._running.values():
                    session.close()
                await asyncio.wait([keeping, *self._running])

    @property
    def outage(self) -> str | None:
        return None if self._session else f"{self._server} is down. {self._problem}".rstrip()

    async def call(self, name: str, arguments: dict[str, Any]) -> CallToolResult:
        """A call is sent at most once, since a tool may have had its effect before it failed."""
        session = None
        try:
            async with asyncio.timeout(self._parameters.timeout):
                if session := await self._ready():
                    result = await session.call(name, arguments)
        except Exception as error:
            if session is None:
                raise CallFailedError(self._unsent("It was not ready in time.")) from None
            if isinstance(cause := error.__cause__, TooManyRequestsError):
                raise CallFailedError(self._turned_away(cause.retry_after)) from None
            session.doubt()
            if isinstance(error, mcp.MCPError) and error.code == mcp.types.INVALID_PARAMS:
                text = mcp.types.TextContent(text=error.message)
                return CallToolResult(content=[text], is_error=True)
            raise CallFailedError(self._describe(session, name, error)) from None
        if session is None:
            raise CallFailedError(self._unsent(self._problem))
        # If the call changed the list of tools, the model's next turn should have the new one.
        with suppress(TimeoutError):
            async with asyncio.timeout(_RELIST_WAIT):
                await self._settled.wait()
        return result

    async def _ready(self) -> Session | None:
        if self._session is None:
            self._settled.clear()
        if not self._settled.is_set():
            self._wanted.set()
            await self._settled.wait()
        return self._session

    def _open(self) -> Session:
        session = Session(self._toolbox, self._parameters, self.secrets, self._doubt, self._listed)
        task = asyncio.create_task(session.run())
        self._running[task] = session
        task.add_done_callback(self._running.pop)
        return session

    async def _keep_connected(self, session: Session) -> None:
        loop, pause = asyncio.get_running_loop(), _FIRST_PAUSE
        while True:
            began = loop.time()
            await session.ended.wait()
            self._session, self._problem = None, session.problem
            if session.was_open:
                logger.warning("%s was lost. %s Reconnecting.", self._server, _account(session))
                # It stays listed through a quick restart, so that a model can try again.
                self._withdrawal = loop.call_later(_RESTART_GRACE, self._offer, None)
                if loop.time() - began > _LONGEST_PAUSE:
                    pause = _FIRST_PAUSE
            else:
                if self._tools is not None:
                    logger.warning("%s is down. %s", self._server, _account(session))
                self._settle(None)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause * random.uniform(0.5, 1)):
                    await self._wanted.wait()
            pause = min(2 * pause, _LONGEST_PAUSE)
            session = self._open()

    def _doubt(self, session: Session) -> None:
        if session is self._session:
            self._settled.clear()

    def _listed(self, session: Session, tools: list[Tool]) -> None:
        if session is not self._session:
            logger.info("%s is connected, with %d tools.", self._server, len(tools))
        self._settle(tools)
        self._session = session

    def _settle(self, tools: list[Tool] | None) -> None:
        self._offer(tools)
        self._wanted.clear()
        self._settled.set()

    def _offer(self, tools: list[Tool] | None) -> None:
        self._cancel_withdrawal()
        if tools != self._tools:
            self._on_tools(tools)
            self._tools = tools

    def _cancel_withdrawal(self) -> None:
        if self._withdrawal:
            self._withdrawal.cancel()

    def _describe(self, session: Session, name: str, error: Exception) -> ErrorReport:
        unsure = "The call may or may not have taken effect."
        match error:
            case TimeoutError():
                seconds = self._parameters.timeout
                message = f"{self._server} did not answer {name!r} in {seconds:g} s. {unsure}"
                return ErrorReport(error_type=FaultTypes.DEADLINE_EXCEEDED, message=message)
            case mcp.SessionNotFoundError():
                return self._unsent("It has forgotten the session.")
            case mcp.ConnectionClosedError(__cause__=httpx2.ConnectError()):
                return self._unsent("It cannot be reached.")
            case mcp.ConnectionClosedError():
                message = f"{self._server} went away during {name!r}. {unsure}"
                return ErrorReport(error_type=FaultTypes.DELIVERY_INTERRUPTED, message=message)
        report = report_exception(error, self.secrets.values)
        details = {"code": error.code} if isinstance(error, mcp.MCPError) else {}
        message = f"{report.message} {session.channel.refusal}".strip()
        return report.model_copy(update={"message": message, "details": details})

    def _turned_away(self, retry_after: float | None) -> ErrorReport:
        return ErrorReport(
            error_type=FaultTypes.DELIVERY_FAILED,
            message=f"{self._server} did not run the call. It answered HTTP 429.",
            retryable=True,
            details={} if retry_after is None else {"retry_after": retry_after},
        )

    def _unsent(self, reason: str) -> ErrorReport:
        message = f"{self._server} did not get the call. {reason}"
        return ErrorReport(error_type=FaultTypes.DELIVERY_FAILED, message=message, retryable=True)


def _account(session: Session) -> str:
    """For the operator. A fault, which models and clients see, leaves out the last words."""
    return f"{session.problem} {session.channel.last_words}".strip()

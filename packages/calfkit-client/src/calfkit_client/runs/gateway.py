"""Starting runs on one agent."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, Unpack

from calfkit_client.connection import Connection
from calfkit_client.inbox.feed import Feed
from calfkit_client.loops import Connections
from calfkit_client.runs.handles import InvocationHandle
from calfkit_client.runs.prompts import Prompt
from calfkit_client.runs.results import InvocationResult, OutputT
from calfkit_client.runs.starts import RunOptions, start_of
from calfkit_core.formats.wire import CallMessage

_DEADLINE_GRACE = 3.0


@dataclass(frozen=True, slots=True)
class Dispatch:
    """Proof that a run was handed to the broker. Its events appear in `client.events()`."""

    correlation_id: str


class AgentGateway(Generic[OutputT]):
    """Starts runs on one agent, and reads their output as one type."""

    def __init__(
        self, connections: Connections, name: str | None, topic: str, output_type: type[OutputT]
    ) -> None:
        self._connections = connections
        self._name = name
        self._topic = topic
        self._output_type = output_type

    async def execute(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[RunOptions]
    ) -> InvocationResult[OutputT]:
        """Start a run and wait for its result. `timeout` ends the wait, not the run."""
        handle = await self.start(prompt, **options)
        return await handle.result(timeout=timeout)

    async def send(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Dispatch:
        """Start a run and do not follow it."""
        connection = self._connections.current()
        call = start_of(connection, prompt, options)
        await self._dispatch(connection, call, connection.dispatcher.send_unfollowed)
        return Dispatch(call.correlation_id)

    async def start(
        self, prompt: Prompt, **options: Unpack[RunOptions]
    ) -> InvocationHandle[OutputT]:
        """Start a run, and return once the broker holds it."""
        connection = self._connections.current()
        call = start_of(connection, prompt, options)
        feed = await self._dispatch(connection, call, connection.dispatcher.send)
        return InvocationHandle(self._connections, feed, self._output_type, self._name)

    async def _dispatch(
        self,
        connection: Connection,
        call: CallMessage,
        send: Callable[[Feed, str, str | None, bytes], Awaitable[None]],
    ) -> Feed:
        from calfkit_client import tracing  # Loading OpenTelemetry would slow the client's import.

        feed = connection.inbox.feed(call.correlation_id, call.start_id)
        if call.deadline is not None:
            # The agent reports a missed deadline itself, unless it is down.
            seconds = call.deadline - connection.transport.now() + _DEADLINE_GRACE
            feed.expires_at = asyncio.get_running_loop().time() + seconds
        destination = connection.namespace.topic(self._topic)
        attributes = {
            "messaging.system": "kafka",
            "messaging.destination.name": destination,
            "calfkit.correlation_id": call.correlation_id,
        }
        with tracing.span(f"send {destination}", attributes, kind=tracing.SpanKind.PRODUCER):
            value = call.model_copy(update={"trace": tracing.current_trace()}).encode()
            await connection.open_inbox()
            await send(feed, self._topic, self._name, value)
        return feed

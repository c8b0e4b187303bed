"""Starting runs on one agent."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, Literal, Unpack

from calfkit_client.connection import Connection
from calfkit_client.inbox.feed import Feed
from calfkit_client.loops import Connections
from calfkit_client.runs.handles import InvocationHandle, check_timeout
from calfkit_client.runs.prompts import Prompt
from calfkit_client.runs.results import InvocationResult, OutputT
from calfkit_client.runs.starts import RunOptions, request_of, start_of
from calfkit_core.content.history import History
from calfkit_core.formats.wire import CallMessage, ConversationRef
from calfkit_core.limits import check_conversation_id


@dataclass(frozen=True, slots=True)
class Dispatch:
    """Proof that a run was handed to the broker. Its events appear in `client.events()`."""

    correlation_id: str


class Starter(Generic[OutputT]):
    """What an agent's gateway and a conversation share."""

    _conversation: ConversationRef | None = None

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
        check_timeout(timeout)  # Or a run would begin that nobody has a handle on.
        handle = await self.start(prompt, **options)
        return await handle.result(timeout=timeout)

    async def send(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Dispatch:
        """Start a run and do not follow it."""
        connection = self._connections.current()
        call = start_of(connection, prompt, options, self._conversation)
        await dispatch(
            connection, self._topic, self._name, call, connection.dispatcher.send_unfollowed
        )
        return Dispatch(call.correlation_id)

    async def start(
        self, prompt: Prompt, **options: Unpack[RunOptions]
    ) -> InvocationHandle[OutputT]:
        """Start a run, and return once the broker holds it."""
        connection = self._connections.current()
        call = start_of(connection, prompt, options, self._conversation)
        feed = await dispatch(connection, self._topic, self._name, call, connection.dispatcher.send)
        return InvocationHandle(self._connections, feed, self._output_type, self._name)


class Conversation(Starter[OutputT]):
    """A history that the agent keeps. Its turns run one at a time, in the order sent."""

    def __init__(
        self, connections: Connections, name: str, topic: str, output_type: type[OutputT], id: str
    ) -> None:
        super().__init__(connections, name, topic, output_type)
        self.id: str = check_conversation_id(id)
        self._conversation = ConversationRef(id=id)

    async def history(self, *, timeout: float | None = None) -> History:
        """Return the messages of the turns that have ended. An unknown id has none."""
        return (await self._ask("read", timeout)).message_history

    async def erase(self, *, timeout: float | None = None) -> None:
        """Erase it, once the turns that were sent before have ended. A later one starts afresh."""
        await self._ask("erase", timeout)

    async def _ask(
        self, action: Literal["read", "erase"], timeout: float | None
    ) -> InvocationResult[str]:
        check_timeout(timeout)
        connection = self._connections.current()
        call = request_of(connection, ConversationRef(id=self.id, action=action))
        feed = await dispatch(connection, self._topic, self._name, call, connection.dispatcher.send)
        handle = InvocationHandle(self._connections, feed, str, self._name)
        return await handle.result(timeout=timeout)


class AgentGateway(Starter[OutputT]):
    """Starts runs on one agent, and reads their output as one type."""

    def conversation(self, id: str) -> Conversation[OutputT]:
        """Address one of the agent's conversations. It begins with its first turn."""
        if self._name is None:
            raise ValueError("One agent keeps a conversation. Give client.agent() its name.")
        return Conversation(self._connections, self._name, self._topic, self._output_type, id)


def follow_handoffs(conversation: Conversation[OutputT]) -> None:
    """Have each turn answered by whoever answered the last, as `ck chat` does."""
    conversation._conversation = ConversationRef(id=conversation.id, follows=True)  # noqa: SLF001


async def dispatch(
    connection: Connection,
    topic: str,
    agent: str | None,
    call: CallMessage,
    send: Callable[[Feed, str, str | None, bytes], Awaitable[None]],
) -> Feed:
    from calfkit_client import tracing  # Loading OpenTelemetry would slow the client's import.

    feed = connection.inbox.feed(call.correlation_id, call.start_id)
    feed.conversation = call.conversation.id if call.conversation else None
    feed.not_before = call.not_before or 0
    if call.deadline is not None:
        seconds = call.deadline - connection.transport.now()
        feed.expires_at = asyncio.get_running_loop().time() + seconds
    destination = connection.namespace.topic(topic)
    attributes = {
        "messaging.system": "kafka",
        "messaging.destination.name": destination,
        "calfkit.correlation_id": call.correlation_id,
    }
    with tracing.span(f"send {destination}", attributes, kind=tracing.SpanKind.PRODUCER):
        value = call.model_copy(update={"trace": tracing.current_trace()}).encode()
        async with connection.dispatcher.in_order(topic, feed.conversation):
            await connection.open_inbox()
            await send(feed, topic, agent, value)
    return feed

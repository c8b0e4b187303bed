"""Starting runs on one agent."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypedDict, Unpack

from calfkit_client.runs.handles import InvocationHandle
from calfkit_client.runs.results import InvocationResult, OutputT
from calfkit_core.budget import Budget
from calfkit_core.content import transcript
from calfkit_core.content.history import History, HistoryItem
from calfkit_core.content.state import State
from calfkit_core.exceptions import MissingTopicsError
from calfkit_core.formats.wire import Address, CallMessage
from calfkit_core.ids import derive_id, new_id
from calfkit_core.limits import check_correlation_id, check_seconds
from calfkit_core.logs import get_logger
from calfkit_core.values import json_value

if TYPE_CHECKING:
    from calfkit_client.client import Client

logger = get_logger("client")

_DEADLINE_GRACE = 3.0


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `send`, `start` and `execute`."""

    correlation_id: str | None
    """Names the run. Starting the same one again on this agent joins the first."""
    message_history: Iterable[HistoryItem] | None
    deps: Mapping[str, Any] | None
    """JSON values that every tool and seam in the run can read. The model never sees them."""
    temp_instructions: str | None
    author: str | None
    progress: bool
    """Also stream `ProgressEvent`s, such as the answer's text as it is written."""
    deadline: float | None
    """Seconds after which the run ends as `DEADLINE_EXCEEDED`."""
    budget: Budget | None


@dataclass(frozen=True, slots=True)
class Dispatch:
    """Proof that a run was handed to the broker. Its events appear in `client.events()`."""

    correlation_id: str


class AgentGateway(Generic[OutputT]):
    """Starts runs on one agent, and reads their output as one type."""

    def __init__(
        self, client: "Client", name: str | None, topic: str, output_type: type[OutputT]
    ) -> None:
        self._client = client
        self._name = name
        self._topic = topic
        self._output_type = output_type

    async def execute(
        self, prompt: str, *, timeout: float | None = None, **options: Unpack[RunOptions]
    ) -> InvocationResult[OutputT]:
        """Start a run and wait for its result. `timeout` ends the wait, not the run."""
        handle = await self.start(prompt, **options)
        return await handle.result(timeout=timeout)

    async def send(self, prompt: str, **options: Unpack[RunOptions]) -> Dispatch:
        """Start a run and do not follow it."""
        call = self._call(prompt, options)
        await self._dispatch(call)
        return Dispatch(call.correlation_id)

    async def start(self, prompt: str, **options: Unpack[RunOptions]) -> InvocationHandle[OutputT]:
        """Start a run, and return once the broker holds it."""
        call = self._call(prompt, options)
        feed = self._client._connection.inbox.feed(call.correlation_id, call.start_id)
        await self._dispatch(call)
        if call.deadline is not None:
            # The agent reports a missed deadline itself, unless it is down.
            feed.expire_after(
                call.deadline - self._client._connection.transport.now() + _DEADLINE_GRACE
            )
        return InvocationHandle(self._client, feed, self._output_type, self._name)

    def _call(self, prompt: str, options: RunOptions) -> CallMessage:
        if unknown := options.keys() - RunOptions.__annotations__.keys():
            known = ", ".join(RunOptions.__annotations__)
            raise TypeError(f"Unknown argument {min(unknown)!r}. A run takes {known}.")
        if not isinstance(prompt, str):
            raise TypeError(f"A prompt is a string, not {type(prompt).__name__}.")
        given_id = options.get("correlation_id")
        correlation_id = new_id() if given_id is None else check_correlation_id(given_id)
        history = History(options.get("message_history") or ())
        history.append(transcript.prompt(prompt, options.get("author")))
        ambient = self._client._deps_factory() if self._client._deps_factory else {}
        seconds = check_seconds("deadline", options.get("deadline"))
        inbox = self._client._connection.inbox.topic
        return CallMessage(
            correlation_id=correlation_id,
            frame_id=derive_id("run", correlation_id),
            start_id=new_id(),
            reply_to=Address(topic=inbox),
            emitter_node_kind="client",
            deps=json_value({**ambient, **(options.get("deps") or {})}, "deps"),
            state=State(
                message_history=history, temp_instructions=options.get("temp_instructions")
            ),
            wants_state=True,
            inbox=inbox,
            progress=options.get("progress") or None,
            deadline=seconds and self._client._connection.transport.now() + seconds,
            budget=options.get("budget"),
        )

    async def _dispatch(self, call: CallMessage) -> None:
        from calfkit_client import tracing  # Loading OpenTelemetry would slow the client's import.

        await self._client._connection.inbox.open()
        attributes = {
            "messaging.system": "kafka",
            "messaging.destination.name": self._topic,
            "calfkit.correlation_id": call.correlation_id,
        }
        with tracing.span(f"send {self._topic}", attributes, kind=tracing.SpanKind.PRODUCER):
            call = call.model_copy(update={"trace": tracing.current_trace()})
            if self._topic not in self._client._connection.known_topics:
                await self._find_topic()
            key = call.correlation_id.encode()
            await self._client._connection.transport.send(self._topic, key, call.encode())

    async def _find_topic(self) -> None:
        client = self._client
        if not await client._connection.transport.describe([self._topic]):
            hint = await client._connection.directory.offline_hint(self._name) if self._name else ""
            try:
                await client._connection.topics.expect([self._topic])
            except MissingTopicsError as error:
                raise MissingTopicsError(error.topics, hint or error.args[1]) from None
            if hint:
                logger.warning("%s Its calls will wait for it.", hint)
        client._connection.known_topics.add(self._topic)

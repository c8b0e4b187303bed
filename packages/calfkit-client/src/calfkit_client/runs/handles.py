"""A run under way."""

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Generic

from calfkit_client.inbox.feed import Feed
from calfkit_client.runs.answer_text import AnswerText
from calfkit_client.runs.results import InvocationResult, OutputT, error_of, terminal_of
from calfkit_core.content.parts import text_of
from calfkit_core.exceptions import ClientTimeoutError
from calfkit_core.formats.run_events import ProgressEvent, RunEvent

if TYPE_CHECKING:
    from calfkit_client.client import Client


class InvocationHandle(Generic[OutputT]):
    """Follows one run. Its methods can be used in any order, and more than once."""

    def __init__(
        self, client: "Client", feed: Feed, output_type: type[OutputT], agent: str | None = None
    ) -> None:
        self.correlation_id: str = feed.correlation_id
        self._client = client
        self._feed = feed
        self._output_type = output_type
        self._agent = agent

    async def result(self, *, timeout: float | None = None) -> InvocationResult[OutputT]:
        """Wait for the run to end. A fault raises `NodeFaultError`.

        After `timeout` seconds this raises `ClientTimeoutError`, and the run goes on.
        """
        try:
            async with asyncio.timeout(timeout):
                reply = await self._feed.wait()
        except TimeoutError:
            raise ClientTimeoutError(
                self.correlation_id, timeout or 0, await self._hint()
            ) from None
        return InvocationResult(reply, self._output_type)

    async def stream(self) -> AsyncIterator[RunEvent | ProgressEvent]:
        """Yield the run's steps from the first, and then `RunCompleted` or `RunFailed`."""
        async for event in self._feed.events():
            yield event
        yield terminal_of(await self._feed.wait())

    async def text(self) -> AsyncIterator[str]:
        """Yield the text meant for the caller: live with `progress=True`, or else at the end."""
        answer = AnswerText()
        async for event in self._feed.events():
            if isinstance(event, ProgressEvent) and (text := answer.feed(event)):
                yield text
        reply = await self._feed.wait()
        if reply.report:
            raise error_of(reply.report, reply)
        if text := answer.finish(text_of(reply.parts)):
            yield text

    async def cancel(self) -> None:
        """Ask every worker to stop this run. If it has not ended, it ends as `RUN_CANCELLED`."""
        if self._feed.reply is None:
            await self._client.cancel(self.correlation_id)

    async def _hint(self) -> str:
        if self._agent:
            return await self._client._connection.directory.offline_hint(self._agent)
        if self._feed.start_id is None and self._feed.is_empty:
            inbox = self._client._connection.inbox.topic
            return (
                f"The inbox {inbox!r} has nothing of it so far. Check the id, "
                "and that the client which started it had the same inbox_topic."
            )
        return ""

"""A run under way."""

import asyncio
import math
from collections.abc import AsyncIterator
from numbers import Real
from typing import Generic

from calfkit_client.inbox.feed import Feed
from calfkit_client.loops import Connections
from calfkit_client.runs.answer_text import AnswerText
from calfkit_client.runs.results import InvocationResult, OutputT, error_of, terminal_of
from calfkit_core.content.parts import text_of
from calfkit_core.exceptions import ClientTimeoutError
from calfkit_core.formats.run_events import ProgressEvent, RunEvent


def check_timeout(timeout: object) -> None:
    if timeout is not None and (not isinstance(timeout, Real) or math.isnan(timeout)):
        raise TypeError(f"timeout is a number of seconds, or None, not {timeout!r:.80}.")


class InvocationHandle(Generic[OutputT]):
    """Follows one run. Its methods can be used in any order, and more than once."""

    def __init__(
        self,
        connections: Connections,
        feed: Feed,
        output_type: type[OutputT],
        agent: str | None = None,
    ) -> None:
        self.correlation_id: str = feed.correlation_id
        self._connections = connections
        self._following = connections.current(), feed
        self._output_type = output_type
        self._agent = agent

    async def result(self, *, timeout: float | None = None) -> InvocationResult[OutputT]:
        """Wait for the run to end. A fault raises `NodeFaultError`.

        After `timeout` seconds this raises `ClientTimeoutError`, and the run goes on.
        """
        check_timeout(timeout)
        try:
            async with asyncio.timeout(timeout):
                reply = await (await self._feed()).wait()
        except TimeoutError:
            raise ClientTimeoutError(
                self.correlation_id, timeout or 0, await self._hint()
            ) from None
        return InvocationResult(reply, self._output_type)

    async def stream(self) -> AsyncIterator[RunEvent | ProgressEvent]:
        """Yield the run's steps from the first, and then `RunCompleted` or `RunFailed`."""
        feed = await self._feed()
        async for event in feed.events():
            yield event
        yield terminal_of(await feed.wait())

    async def text(self) -> AsyncIterator[str]:
        """Yield the text meant for the caller: live with `progress=True`, or else at the end."""
        answer = AnswerText()
        feed = await self._feed()
        async for event in feed.events():
            if isinstance(event, ProgressEvent) and (text := answer.feed(event)):
                yield text
        reply = await feed.wait()
        if reply.report:
            raise error_of(reply.report, reply)
        if text := answer.finish(text_of(reply.parts)):
            yield text

    async def cancel(self) -> None:
        """Ask every worker to stop this run. If it has not ended, it ends as `RUN_CANCELLED`."""
        if self._following[1].reply is None:
            await self._connections.current().cancel(self.correlation_id)

    async def _feed(self) -> Feed:
        (earlier, feed), connection = self._following, self._connections.current()
        if connection is not earlier and feed.reply is None:
            feed = await connection.take_over(feed, earlier)
            self._following = connection, feed
        return feed

    async def _hint(self) -> str:
        connection, feed = self._connections.current(), self._following[1]
        if self._agent:
            return await connection.directory.offline_hint(self._agent)
        if feed.start_id is None and feed.is_empty:
            inbox = connection.namespace.topic(connection.inbox.topic)
            return (
                f"The inbox {inbox!r} has nothing of it so far. Check the id, "
                "and that the client which started it had the same inbox_topic."
            )
        return ""

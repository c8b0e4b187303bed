"""Which partition holds a conversation, or a run whose caller chose its id."""

import asyncio
from math import inf

from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import Transport, partition_of
from calfkit_core.exceptions import MissingTopicsError, TopicConfigError
from calfkit_core.formats.rows import Spread
from calfkit_core.formats.topics import CONVERSATIONS
from calfkit_core.ids import new_id
from calfkit_core.logs import get_logger

logger = get_logger("client")

_RUNS = "#runs"
_ASK_AGAIN_AFTER = 600.0


class Spreads:
    """An agent's conversations stay on the partitions that it had when the first one began.

    Going by the count of the day would send a turn to an owner that lacks the earlier ones. It
    would do the same to a start that is retried, so those have a count too, apart from that one.
    """

    def __init__(self, transport: Transport, topics: Topics, timeout: float) -> None:
        self._now = transport.now
        self._refused_at = -inf
        self._topics = topics
        self._table: Table[Spread] = Table(transport, CONVERSATIONS, Spread, None, timeout)
        self._table.wipe_listeners.append(lambda _: self._confirmed.clear())
        self._counts: dict[str, int] = {}
        self._confirmed: set[str] = set()
        self._lock = asyncio.Lock()

    async def close(self) -> None:
        await self._table.close()

    async def partition(self, topic: str, conversation: str, partitions: int) -> int:
        async with self._lock:
            if topic not in self._confirmed or self._counts[topic] > partitions:
                self._counts[topic] = await self._agree(topic, partitions)
                self._confirmed.add(topic)
        return partition_of(conversation.encode(), self._counts[topic])

    async def of_run(self, topic: str, correlation_id: str, partitions: int) -> int:
        """A caller that may not use the table goes by the count of the day."""
        if self._now() - self._refused_at > _ASK_AGAIN_AFTER:
            try:
                return await self.partition(topic + _RUNS, correlation_id, partitions)
            except (MissingTopicsError, TopicConfigError) as error:
                if self._refused_at == -inf:
                    logger.warning(
                        "A start that is retried after its agent has gained partitions will run "
                        "twice. Allow this user to Read and Write %r. %s",
                        *(CONVERSATIONS, error),
                    )
                self._refused_at = self._now()
        return partition_of(correlation_id.encode(), partitions)

    async def _agree(self, topic: str, partitions: int) -> int:
        await self._table.sync()
        while (count := self._recorded(topic, partitions)) is None:
            await self._topics.require([CONVERSATIONS])
            # If the table was deleted, this client still knows what it said.
            proposed = min(self._counts.get(topic, partitions), partitions)
            await self._table.put(f"{topic}/{new_id()}", Spread(partitions=proposed))
            await self._table.sync()
        return count

    def _recorded(self, topic: str, partitions: int) -> int | None:
        """A count above the topic's is from before the agent's topics were made anew."""
        rows = (row for key, row in self._table.rows.items() if key.partition("/")[0] == topic)
        return next((row.partitions for row in rows if row.partitions <= partitions), None)

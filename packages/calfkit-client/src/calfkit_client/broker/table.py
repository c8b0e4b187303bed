"""A compacted topic, held whole in memory."""

import asyncio
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from calfkit_client.broker.transport import KTableReaderTuning, Transport, Watch
from calfkit_core.content.parts import adapter_for, explain
from calfkit_core.exceptions import ClientClosedError
from calfkit_core.logs import get_logger
from calfkit_core.values import Versioned

logger = get_logger("tables")

RowT = TypeVar("RowT", bound=Versioned)


class Table(Generic[RowT]):
    """Rows by key, in the order of their first writing. `listeners` hear of each change.

    When the topic is deleted or made anew they hear each row go, and then `wipe_listeners` are
    given the rows that were lost.
    """

    def __init__(
        self,
        transport: Transport,
        topic: str,
        row_type: Any,
        tuning: KTableReaderTuning | None = None,
        timeout: float = 30,
    ) -> None:
        self.topic = topic
        self.rows: dict[str, RowT] = {}
        self.listeners: list[Callable[[str, RowT | None], None]] = []
        self.wipe_listeners: list[Callable[[dict[str, RowT]], None]] = []
        self.keys: dict[str, None] = {}
        """Of every row, even one that cannot be read or that a listener has taken out of `rows`."""
        self._transport = transport
        self._row_type = row_type
        self._tuning = tuning or KTableReaderTuning()
        self._timeout = timeout
        self._watch: Watch | None = None
        self._opening = asyncio.Lock()
        self._closed = False

    @property
    def is_followed(self) -> bool:
        return self._watch is not None

    async def sync(self) -> None:
        """Catch up with every row written so far. A topic that does not exist is empty."""
        async with self._opening:
            self.check_open()
            if (watch := self._watch) is None:
                await self._transport.start()
                if await self._transport.describe([self.topic]):
                    self._watch = await self._transport.watch(
                        self.topic, self._receive, self._tuning, self._timeout, self._wipe
                    )
                else:
                    self._transport.check_allowed(self.topic)
                return
        # A watch that another caller was opening may have fixed its end before this call began.
        await watch.sync()

    async def put(self, key: str, row: RowT | None) -> None:
        """Write a row, or remove it with `None`. It shows in `rows` once it is read back."""
        value = None if row is None else row.encode()
        await self._transport.send(self.topic, key.encode(), value, partition=0)

    def check_open(self) -> None:
        if self._closed:
            raise ClientClosedError()

    async def close(self) -> None:
        self._closed = True
        watch, self._watch = self._watch, None
        if watch:
            await watch.close()

    def _receive(self, key: str, value: bytes | None) -> None:
        if value is None:
            self.keys.pop(key, None)
        else:
            self.keys[key] = None
        self._apply(key, value)

    def _wipe(self) -> None:
        lost = dict(self.rows)
        for key in list(self.keys):
            self._receive(key, None)
        for listener in list(self.wipe_listeners):
            listener(lost)

    def _apply(self, key: str, value: bytes | None) -> None:
        row = None
        if value is None:
            self.rows.pop(key, None)
        else:
            try:
                row = self.rows[key] = adapter_for(self._row_type).validate_json(value)
            except ValidationError as error:
                logger.warning("Ignoring row %r of %r: %r", key, self.topic, explain(error))
                return
        for listener in list(self.listeners):
            listener(key, row)

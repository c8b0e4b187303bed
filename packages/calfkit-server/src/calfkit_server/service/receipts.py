"""What servers have accepted. A run is known by its receipt until a worker has told of it."""

import asyncio
from contextlib import suppress

from pydantic import ValidationError

from calfkit_client.broker.transport import KTableReaderTuning, Watch
from calfkit_client.connection import Connection
from calfkit_core.exceptions import MissingTopicsError
from calfkit_core.formats.rows import Receipt
from calfkit_core.formats.topics import SERVER_RECEIPTS
from calfkit_core.scratch import open_scratch
from calfkit_server.limits import BROKER_PATIENCE

_KEPT_FOR = 7 * 24 * 3600.0
_TIME_TO_READ_ALL = 60.0


class Receipts:
    """Their topic has one partition, so all servers agree which request took an id first."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._db = open_scratch()
        self._db.executescript(
            "CREATE TABLE receipts (run, at, value);"
            "CREATE INDEX by_run ON receipts (run); CREATE INDEX by_time ON receipts (at)"
        )
        self._has_topic = False
        self._awaited: dict[str, asyncio.Event] = {}
        self._watch: asyncio.Task[Watch] | None = None
        connection.close_with(self.close)

    async def write(self, run: str, receipt: Receipt) -> None:
        transport = self._connection.transport
        async with asyncio.timeout(BROKER_PATIENCE):
            await self._require_topic()
            try:
                await transport.send(SERVER_RECEIPTS, run.encode(), receipt.encode(), partition=0)
            except MissingTopicsError:
                self._has_topic = False
                raise

    async def of(self, run: str) -> list[Receipt]:
        """Return a run's receipts, in the order in which they were written."""
        await self._sync()
        return self.known(run)

    async def claim(self, run: str, receipt: Receipt) -> list[Receipt]:
        """Write a receipt, and return the run's once that one has been read back."""
        if not (self._watch and self._watch.done()):
            await self._sync()
        self._forget_expired()
        read_back = self._awaited[receipt.start_id] = asyncio.Event()
        try:
            await self.write(run, receipt)
            async with asyncio.timeout(BROKER_PATIENCE):
                await read_back.wait()
        finally:
            del self._awaited[receipt.start_id]
        return self.known(run)

    async def starting_with(self, prefix: str) -> list[tuple[str, float]]:
        """Return these runs with when each was first accepted, the newest first."""
        await self._sync()
        query = (
            "SELECT run, min(at) FROM receipts WHERE run >= ? AND run < ? "
            "GROUP BY run ORDER BY min(at) DESC LIMIT 1000"
        )
        return self._db.execute(query, [prefix, prefix + "\U0010ffff"]).fetchall()

    def known(self, run: str) -> list[Receipt]:
        """Like `of`, for those that have been read so far."""
        rows = self._db.execute("SELECT value FROM receipts WHERE run = ? ORDER BY rowid", [run])
        return [Receipt.model_validate_json(value) for (value,) in rows]

    async def _require_topic(self) -> None:
        if not self._has_topic:
            await self._connection.transport.start()
            await self._connection.topics.require([SERVER_RECEIPTS])
            self._has_topic = True

    async def _sync(self) -> None:
        async with asyncio.timeout(BROKER_PATIENCE):
            await self._require_topic()
            # The first reading may be long, so it goes on when a request gives up.
            self._watch = opening = self._watch or asyncio.create_task(self._open())
            await (await asyncio.shield(opening)).sync()
        self._forget_expired()

    def _forget_expired(self) -> None:
        expired = self._connection.transport.now() - _KEPT_FOR
        self._db.execute("DELETE FROM receipts WHERE at < ?", [expired])

    async def _open(self) -> Watch:
        self._wipe()
        try:
            return await self._connection.transport.watch(
                SERVER_RECEIPTS,
                self._add,
                KTableReaderTuning(),
                _TIME_TO_READ_ALL,
                self._wipe,
                is_log=True,
            )
        except Exception:
            self._watch = None
            raise

    def _add(self, run: str, value: bytes | None) -> None:
        with suppress(ValidationError):
            receipt = Receipt.model_validate_json(value or b"")
            self._db.execute("INSERT INTO receipts VALUES (?, ?, ?)", (run, receipt.at, value))
            if read_back := self._awaited.get(receipt.start_id):
                read_back.set()

    def _wipe(self) -> None:
        self._has_topic = False
        self._db.execute("DELETE FROM receipts")

    async def close(self) -> None:
        if opening := self._watch:
            opening.cancel()
            [watch] = await asyncio.gather(opening, return_exceptions=True)
            if not isinstance(watch, BaseException):
                await watch.close()

"""Writes the run index. A worker that may not says so once, and serves without it."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

from calfkit_client.connection import Connection
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.pieces import PIECE_BYTES
from calfkit_core.formats.run_rows import EXCERPT_HEADER, Excerpt, RunRow
from calfkit_core.formats.topics import RUN_INDEX, RUN_STEPS, RUNS
from calfkit_core.formats.wire import ERASURE_HEADER, CallMessage, ErasureMessage
from calfkit_core.logs import get_logger
from calfkit_worker.contract.node import Node
from calfkit_worker.engine import index_rows
from calfkit_worker.engine.entries import Entry
from calfkit_worker.engine.frame import Frame
from calfkit_worker.health import Harm, Problems
from calfkit_worker.services.handoffs import Handoffs
from calfkit_worker.services.outbox import REFUSED, Outbox
from calfkit_worker.tasks import Tasks

logger = get_logger("worker")

_Work: TypeAlias = Coroutine[Any, Any, Any]

_SLOW_STEP = 0.05
_ASK_AGAIN_AFTER = 60.0
_MAX_UNAWAITED = 10_000


class Indexer:
    def __init__(self, connection: Connection, outbox: Outbox, problems: Problems) -> None:
        self._handoffs = Handoffs(connection.transport)
        self._now = connection.transport.now
        self._topics = connection.topics
        self._namespace = connection.namespace
        self._outbox = outbox
        self._problems = problems
        self._unawaited = Tasks(lambda error: logger.debug("An index row was dropped: %r", error))
        self._running: dict[Callable[[], RunRow], float] = {}
        self._tick: asyncio.TimerHandle | None = None
        self._refused_at: dict[str, float] = {}

    async def open(self, nodes: Sequence[Node]) -> None:
        self._handoffs.inputs = {node.topics.input for node in nodes}
        try:
            if not all(node.only_observes for node in nodes):
                await self._topics.require(RUN_INDEX)
        except REFUSED as error:
            self._do_without(RUN_INDEX, error)

    async def close(self) -> None:
        await self._unawaited.cancel()

    def tell_of(
        self, node: Node, partition: int, frame: Frame, entry: Entry, offset: int | None
    ) -> list[_Work]:
        """Give the writes that go beside an entry's other outputs. `offset` is its handoff's."""
        if (row := index_rows.row_of(node, partition, frame, entry, self._now())) is None:
            return []
        if row.successor:
            successor = row.successor.model_copy(update={"offset": offset})
            row = row.model_copy(update={"successor": successor})
        work = [self._write(index_rows.topic_of(row, entry), row)]
        if not self._refused_at and (excerpt := index_rows.excerpt_of(frame, entry)):
            work.append(self._keep(node, partition, excerpt))
        return work

    def refuse(self, node: Node, partition: int, call: CallMessage, report: ErrorReport) -> _Work:
        """Fail a run that has taken no step. If it takes one after all, that stands."""
        return self._fail(node, partition, call, report, index_rows.BEFORE_ANY_STEP)

    def overrule(self, node: Node, partition: int, call: CallMessage, report: ErrorReport) -> _Work:
        """Fail a run whatever its entries say, since its caller has been given this fault."""
        return self._fail(node, partition, call, report, index_rows.AFTER_EVERY_STEP)

    async def handoffs_to(self, topic: str) -> list[RunRow]:
        """Those whose successor has no row, which says nothing if its rows are being refused."""
        return [] if self._refused_at else await self._handoffs.unheard_of(topic)

    def erase(self, note: ErasureMessage) -> _Work:
        return self._write(RUNS, note)

    def give_up(self, run: str) -> _Work:
        """Tell of a failed run that can no longer be resumed."""
        return self.erase(ErasureMessage(v=2, correlation_id=run, at=self._now(), only_steps=True))

    @contextmanager
    def if_slow(self, make_row: Callable[[], RunRow]) -> Iterator[None]:
        """Tell of a step that is under way. Of a quick one, its entry's row tells soon enough."""

        self._running[make_row] = asyncio.get_running_loop().time()
        if self._tick is None:
            self._on_tick()
        try:
            yield
        finally:
            self._running.pop(make_row, None)

    def _on_tick(self) -> None:
        loop = asyncio.get_running_loop()
        slow = [each for each, began in self._running.items() if began <= loop.time() - _SLOW_STEP]
        for make_row in slow:
            del self._running[make_row]
            if len(self._unawaited) < _MAX_UNAWAITED:
                self._unawaited.start(self._write(RUN_STEPS, make_row()))
        self._tick = loop.call_later(_SLOW_STEP, self._on_tick) if self._running else None

    def _fail(
        self, node: Node, partition: int, call: CallMessage, report: ErrorReport, step: int
    ) -> _Work:
        """The writing keeps no hold on the call."""
        if node.only_observes or call.action or not call.is_root:
            return self._write(RUNS, None)
        row = index_rows.row_of_refusal(node, partition, call, report, step, self._now())
        return self._write(RUNS, row)

    async def _keep(self, node: Node, partition: int, excerpt: Excerpt) -> None:
        key, value = excerpt.correlation_id.encode(), excerpt.encode()
        if len(value) > PIECE_BYTES:
            value = index_rows.abridged(excerpt).encode()
        with suppress(*REFUSED):  # A trace then goes without this text.
            await self._outbox.send_bytes(
                node.topics.returns, key, value, partition, [(EXCERPT_HEADER, b"")]
            )

    async def _write(self, topic: str, row: RunRow | ErasureMessage | None) -> None:
        """Return once the broker has the row, or at once if it has been refusing them."""
        if row is None:
            return
        if topic not in self._refused_at:
            await self._send(topic, row)
        elif self._now() - self._refused_at[topic] > _ASK_AGAIN_AFTER:
            self._refused_at[topic] = self._now()
            self._unawaited.start(self._send(topic, row))

    async def _send(self, topic: str, row: RunRow | ErasureMessage) -> None:
        key = row.correlation_id.encode()
        headers = [(ERASURE_HEADER, b"")] if isinstance(row, ErasureMessage) else []
        try:
            await self._outbox.send_bytes(topic, key, row.encode(), 0, headers)
        except REFUSED as error:
            self._do_without((topic,), error)
        else:
            if self._refused_at.pop(topic, None) is not None and not self._refused_at:
                self._problems.clear(RUN_INDEX)

    def _do_without(self, topics: tuple[str, ...], error: Exception) -> None:
        self._refused_at |= dict.fromkeys(topics, self._now())
        names = " and ".join(repr(self._namespace.topic(topic)) for topic in RUN_INDEX)
        self._problems.report(
            RUN_INDEX,
            Harm.NONE,
            "This worker's runs are served, but cannot be listed or resumed. Create "
            f"{names}, and allow it to Write them. {error}",
        )

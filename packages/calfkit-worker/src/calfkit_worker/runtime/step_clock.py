"""Times the steps that one input leads to, for the run index."""

from contextlib import AbstractContextManager, nullcontext

from calfkit_core.formats.run_rows import RunRow, Timing
from calfkit_worker.engine.entries import Entry
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.index_rows import row_under_way, stamp_of
from calfkit_worker.engine.states import Input
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.intake import Delivery


class StepClock:
    def __init__(
        self, hosted: HostedNode, delivery: Delivery, frame: Frame, earlier_starts: int
    ) -> None:
        self._node = hosted.node
        self._now = hosted.services.transport.now
        self._indexer = hosted.services.indexer
        self._record = delivery.record
        self._frame = frame
        self._attempts = earlier_starts + 1 if earlier_starts else None
        self._began: float | None = None

    def running(self, message: Input | None) -> AbstractContextManager[None]:
        """Wraps the time that user code takes."""
        self._began = began = self._now()

        def under_way() -> RunRow:
            partition, timing = self._record.partition, self._timing(began, None)
            return row_under_way(self._node, partition, self._frame, message, timing)

        is_told_by_its_caller = self._node.is_leaf and not self._frame.call.is_root
        is_untold = is_told_by_its_caller or self._node.only_observes
        return nullcontext() if is_untold else self._indexer.if_slow(under_way)

    def stamped(self, entry: Entry, message: Input | None) -> Entry:
        """`entry` must not have been applied yet."""
        now = self._now()
        stamp = stamp_of(self._frame, message, self._timing(self._began or now, now), entry.spent)
        self._began = self._attempts = None
        return entry.model_copy(update={"stamp": stamp})

    def _timing(self, began: float, ended: float | None) -> Timing:
        return Timing(
            arrived=self._record.timestamp / 1000,
            began=round(began, 4),
            ended=ended and round(ended, 4),
            attempts=self._attempts,
        )

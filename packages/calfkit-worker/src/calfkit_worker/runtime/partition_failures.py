"""Which of a node's partitions keep failing, and whether a restart could help."""

import asyncio
from collections import Counter
from collections.abc import Callable

from calfkit_core.exceptions import CalfkitError, ForbiddenTopicError, MissingTopicsError
from calfkit_core.logs import get_logger
from calfkit_worker.health import Harm, Problems, cause_of
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.store.fenced_log import FencedError

logger = get_logger("worker")

_FAILURES_IN_A_ROW = 5
_STEADY_AFTER = 5.0


class PartitionFailures:
    """A failure stays a problem until its partition has served for a while, or has moved."""

    def __init__(self, hosted: HostedNode, problems: Problems) -> None:
        self._name = hosted.node.name
        self._group = hosted.group
        self._now = hosted.services.transport.now
        self._problems = problems
        self._own_failures: Counter[int] = Counter()
        self._last_trouble: dict[int, float] = {}

    @property
    def is_hopeless(self) -> bool:
        return any(count >= _FAILURES_IN_A_ROW for count in self._own_failures.values())

    def fenced(self, number: int, fenced: FencedError) -> None:
        if fenced.group in (None, self._group):
            logger.info("Partition %d of %r was claimed by another replica.", number, self._name)
            return
        self._last_trouble[number] = self._now()
        sentence = (
            f"{self._name!r} is served by the groups {self._group!r} and {fenced.group!r}, which "
            "keep taking it from each other. Give its replicas one group_id, and a separate "
            "deployment its own namespace=."
        )
        self._problems.report((self, number), Harm.NOT_READY, sentence)

    def failed(self, number: int, error: Exception) -> None:
        if isinstance(error, MissingTopicsError) and not isinstance(error, ForbiddenTopicError):
            return  # The topic is made again, or else is reported as missing.
        sentence = f"{self._name!r} cannot serve partition {number}. {cause_of(error)}"
        if number not in self._last_trouble and not isinstance(error, MissingTopicsError):
            logger.error("%s It will restore the partition.", sentence, exc_info=error)
            self._problems.note((self, number), Harm.NOT_READY, sentence)
        self._last_trouble[number] = self._now()
        # The others lie with the broker or its topics, where a new process would meet them too.
        if not isinstance(error, CalfkitError | TimeoutError):
            self._own_failures[number] += 1
        is_hopeless = self._own_failures[number] >= _FAILURES_IN_A_ROW
        harm = Harm.NOT_LIVE if is_hopeless else Harm.NOT_READY
        self._problems.report((self, number), harm, sentence)

    async def watch(self, unserved: Callable[[], list[int]]) -> None:
        """Forget the troubles of each partition that has become steady."""
        while True:
            await asyncio.sleep(1)
            for number, at in list(self._last_trouble.items()):
                if number in unserved():
                    self._last_trouble[number] = self._now()
                elif self._now() - at >= _STEADY_AFTER:
                    self._forget(number)

    def _forget(self, number: int) -> None:
        self._own_failures.pop(number, None)
        self._last_trouble.pop(number, None)
        self._problems.clear((self, number))

    def keep_only(self, numbers: list[int]) -> None:
        for number in self._last_trouble.keys() - numbers:
            self._forget(number)

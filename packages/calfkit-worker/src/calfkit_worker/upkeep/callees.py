"""Notices the calls that wait for a node which no worker serves."""

from collections.abc import Sequence

from calfkit_core.exceptions import MissingTopicsError
from calfkit_core.formats.topics import NodeTopics
from calfkit_worker.health import Harm, Problems
from calfkit_worker.runtime.host import NodeHost
from calfkit_worker.runtime.hosted_node import Services

_UNANSWERED_FOR = 10.0


class Callees:
    """Such a call goes on waiting, since its node may only be down for a deploy."""

    def __init__(self, services: Services, hosts: Sequence[NodeHost], problems: Problems) -> None:
        self._services = services
        self._hosts = hosts
        self._problems = problems
        self._reported: set[tuple[str, str]] = set()
        self._is_forbidden = False

    async def check(self) -> None:
        before = self._services.transport.now() - _UNANSWERED_FOR
        waiting = self._services.outbox.take_handoffs() | {
            (host.hosted.node.name, topic)
            for host in self._hosts
            for partition in host.serving()
            for topic in partition.awaited(before)
        }
        unserved = set()
        for caller, topic in sorted(waiting):
            callee = NodeTopics.containing(topic)
            if callee and (sentence := await self._absence_of(callee)):
                unserved.add((caller, topic))
                self._problems.report((caller, topic), Harm.NONE, f"{caller!r} {sentence}")
        for key in self._reported - unserved:
            self._problems.clear(key)
        self._reported = unserved

    async def _absence_of(self, callee: NodeTopics) -> str | None:
        called = f"has called the {callee.kind} {callee.name!r}"
        try:
            if not self._is_forbidden and await self._services.presence.is_served(callee):
                return None
        except MissingTopicsError:
            self._is_forbidden = True
        if self._is_forbidden:
            return f"{called}, and may not read the directory to see why there is no answer yet."
        return (
            f"{called}, which no worker serves. The call waits in {callee.input!r}. Start a worker "
            "for it, or check its name."
        )

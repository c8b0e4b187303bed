"""What is wrong with a worker, as its parts report it."""

import logging
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol, TypeAlias

from calfkit_core.faults import report_exception
from calfkit_core.logs import get_logger, printable

logger = get_logger("worker")


@dataclass(frozen=True, slots=True)
class Health:
    """How a worker is doing."""

    live: bool
    """False when it cannot make progress, and a restart may cure that."""
    ready: bool
    """Whether it is serving all its nodes now."""
    problems: list[str]
    """Sentences that name the node and the cause. A worker can have some and still be ready."""


class Harm(IntEnum):
    NONE = 0
    NOT_READY = 1
    NOT_LIVE = 2


Problem: TypeAlias = tuple[Harm, str]


class Problems:
    """The problems that last. Each has a key, under which it is replaced or cleared."""

    def __init__(self) -> None:
        self.sources: list[Callable[[], Iterable[Problem]]] = []
        """Parts that can say at any moment what is wrong with them."""
        self._open: dict[Hashable, Problem] = {}

    def note(self, key: Hashable, harm: Harm, sentence: str) -> None:
        """Keep a problem that needs no log line, or has had one."""
        self._open[key] = harm, sentence

    def report(self, key: Hashable, harm: Harm, sentence: str) -> None:
        """Keep a problem, and log it if it is new or has grown worse."""
        if key not in self._open or harm > self._open[key][0]:
            logger.log(logging.ERROR if harm is Harm.NOT_LIVE else logging.WARNING, "%s", sentence)
        self.note(key, harm, sentence)

    def clear(self, key: Hashable) -> None:
        self._open.pop(key, None)

    def on_death(self, work: str) -> Callable[[BaseException], None]:
        """The `on_error` of tasks that should last as long as the worker does."""

        def died(error: BaseException) -> None:
            sentence = f"{work} has stopped, so restart the worker. {cause_of(error)}"
            self.report(work, Harm.NOT_LIVE, sentence)

        return died

    def health(self) -> Health:
        found = [*self._open.values(), *(each for source in self.sources for each in source())]
        worst_first = sorted(found, key=lambda problem: -problem[0])
        harm = worst_first[0][0] if worst_first else Harm.NONE
        sentences = list(dict.fromkeys(sentence for _, sentence in worst_first))
        return Health(harm < Harm.NOT_LIVE, harm < Harm.NOT_READY, sentences)


class _Named(Protocol):
    name: str


def names_of(nodes: Iterable[_Named]) -> str:
    return ", ".join(repr(node.name) for node in nodes) or "no node"


def cause_of(error: BaseException) -> str:
    """Describe an error without the secrets in its text, since probes show it to whoever asks."""
    return printable(f"{type(error).__name__}: {report_exception(error).message}")

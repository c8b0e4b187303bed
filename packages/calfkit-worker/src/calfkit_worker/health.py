"""What is wrong with a worker, as its parts report it."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import IntEnum

from calfkit_core.logs import get_logger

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


class Problems:
    """The problems that last. Each has a key, under which it is replaced or cleared."""

    def __init__(self) -> None:
        self._open: dict[Hashable, tuple[Harm, str]] = {}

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
            self.report(work, Harm.NOT_LIVE, f"{work} has stopped ({error!r}). Restart the worker.")

        return died

    def health(self) -> Health:
        worst_first = sorted(self._open.values(), key=lambda problem: -problem[0])
        harm = worst_first[0][0] if worst_first else Harm.NONE
        sentences = [sentence for _, sentence in worst_first]
        return Health(harm < Harm.NOT_LIVE, harm < Harm.NOT_READY, sentences)

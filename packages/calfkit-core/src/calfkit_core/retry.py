"""How often, and for how long, a failed step is tried again."""

from dataclasses import dataclass

from calfkit_core.limits import check_count, check_seconds, require_seconds


@dataclass(frozen=True, slots=True)
class Retry:
    """Waits that double from `first_delay` up to `max_delay` seconds, with jitter.

    The step's fault stands after `attempts` tries in all, or `give_up_after` seconds after its
    first failure, whichever comes first. `None` sets no such limit.
    """

    attempts: int | None = None
    first_delay: float = 1.0
    max_delay: float = 60.0
    give_up_after: float | None = 600.0

    def __post_init__(self) -> None:
        if self.attempts is not None:
            check_count("attempts", self.attempts)
        check_seconds("give_up_after", self.give_up_after)
        for name in ("first_delay", "max_delay"):
            require_seconds(name, getattr(self, name))


DEFAULT_RETRY = Retry()


def delay_after(policy: Retry, failures: int) -> float:
    """The longest wait after this many failures in a row."""
    return min(policy.first_delay * 2.0 ** min(failures - 1, 100), policy.max_delay)


def check_retry(retry: Retry | None) -> Retry | None:
    if not isinstance(retry, Retry | None):
        raise TypeError(f"retry= takes a Retry(...), such as Retry(attempts=3), not {retry!r:.80}.")
    return retry

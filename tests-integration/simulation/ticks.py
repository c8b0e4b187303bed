"""A schedule that fires for a while, and what its ticks promise."""

from datetime import datetime
from math import inf

from calfkit import Schedule
from calfkit_client.ticks import next_tick

START = 1_800_000_000.0
EVERY = 4.0
LAST_TICK = START + 6 * EVERY
SCHEDULE = Schedule("rounds", agent="expert", prompt="Help.", every=EVERY)


def next_tick_until_the_last(rule, after):
    """A seed must come to an end."""
    return due if (due := next_tick(rule, after)) <= LAST_TICK else inf


class Ticks:
    def __init__(self, ledger, now):
        self._ledger, self._now = ledger, now
        self._running = self._due = None
        self._free_since = None
        """When the schedule was first hosted, or its last run ended."""

    @property
    def is_one_owed(self):
        return not self._running and (self._free_since or 0) < LAST_TICK

    def on_hosted(self, since):
        self._free_since = self._free_since or since

    def on_fired(self, run):
        check, due = self._ledger.check, datetime.fromisoformat(run.partition("@")[2]).timestamp()
        check(self._running is None, "one tick at a time", f"{run} beside {self._running}")
        check(due <= self._now(), "a wait takes its time", run)
        check(due - EVERY <= (self._free_since or 0), "no tick is lost", f"that before {run}")
        self._ledger.seen["tick"] += 1
        self._ledger.seen["tick after an outage"] += due + EVERY < self._now()
        self._running, self._due = run, due

    def on_ended(self, run):
        if run == self._running:
            self._running, self._free_since = None, self._now()
            self._ledger.seen["tick skipped"] += self._due + EVERY < self._now()

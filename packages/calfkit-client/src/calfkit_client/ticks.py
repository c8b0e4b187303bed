"""When a schedule's ticks fall."""

from datetime import UTC, datetime, tzinfo
from math import floor, inf
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from calfkit_core.formats.rows import TickRule

_CRON_FIELDS = 5
"""Libraries disagree on whether a sixth, for seconds, comes first or last."""


def next_tick(rule: TickRule, after: float) -> float:
    """Return infinity if there is none. Raises a `ValueError` for a rule that cannot be read."""
    if rule.every:
        period = max(round(rule.every * 1000), 1)  # In milliseconds, so that no error adds up.
        tick = floor(after * 1000) // period * period + period
        return (tick if tick / 1000 > after else tick + period) / 1000
    ticks = _cron_ticks(rule.cron or "", datetime.fromtimestamp(after, _zone(rule.timezone)))
    # From within the hour that comes twice, cronsim gives times of its first pass.
    return next((tick.timestamp() for tick in ticks if tick.timestamp() > after), inf)


def _cron_ticks(cron: str, after: datetime) -> CronSim:
    try:
        if len(cron.split()) != _CRON_FIELDS:
            raise CronSimError("Wrong number of fields")
        return CronSim(cron, after)
    except (CronSimError, ValueError) as error:
        raise ValueError(
            f"{cron!r:.80} is not a valid cron expression. {error}. Give a minute, an hour, a day "
            "of the month, a month and a day of the week, as in '0 8 * * MON-FRI'."
        ) from None


def _zone(name: str | None) -> tzinfo:
    try:
        return UTC if name in (None, "UTC") else ZoneInfo(str(name))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"{name!r:.80} is not a time zone that this machine knows. Give an IANA name, such as "
            "'Europe/Oslo'. If the machine has no list of them, install the package tzdata."
        ) from None

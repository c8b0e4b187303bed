"""Counts, failures, latency, tokens and cost over time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain
from math import ceil, inf
from sys import intern
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import Field

from calfkit_client.index.glance import Figures as RunFigures
from calfkit_client.index.search import OPEN
from calfkit_core.formats.wire import LAST_MOMENT
from calfkit_server.errors import Refusal
from calfkit_server.operating.filters import FilterDep
from calfkit_server.service.listing import in_mesh
from calfkit_server.service.views import View
from calfkit_server.web.guard import OperatorDep

router = APIRouter(tags=["operating"])

_DAY = 86_400.0


class Figures(View):
    """A run counts where it began. What an open run's callees have spent is not in yet."""

    runs: int
    completed: int
    failed: int
    cancelled: int
    open: int = Field(description="Running or waiting.")
    median_seconds: float | None = Field(description="Of the runs that have ended.")
    p95_seconds: float | None
    input_tokens: int
    output_tokens: int
    total_tokens: int
    cost_usd: float | None = Field(description="Of the turns that have a price, if any has.")
    unpriced_runs: int = Field(description="Those with a turn that has no price.")


class Bucket(Figures):
    start: datetime


class Stats(View):
    since: datetime
    until: datetime
    bucket_seconds: float
    total: Figures
    buckets: list[Bucket]


@dataclass(slots=True)
class _Tally:
    statuses: list[str] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)
    input_tokens: float = 0
    output_tokens: float = 0
    total_tokens: float = 0
    unpriced: int = 0


@router.get("/stats")
async def get_stats(
    access: OperatorDep, wanted: FilterDep, buckets: Annotated[int, Query(ge=1, le=500)] = 60
) -> Stats:
    """The runs that match, in buckets of equal length. By default, those of the last 24 hours."""
    await access.hub.check_broker()
    now = access.connection.transport.now() + 0.001
    until = min(now if wanted.until == inf else wanted.until, LAST_MOMENT)
    since = wanted.since or max(until - _DAY, 0)
    if since >= until:
        raise Refusal(422, "invalid", "since must be before until, which is now by default.")
    width, tallies = (until - since) / buckets, [_Tally() for _ in range(buckets)]

    def add(runs: list[RunFigures]) -> None:
        for started, status, ended, read, written, tokens, cost, is_unpriced in runs:
            tally = tallies[min(int((started - since) / width), buckets - 1)]
            tally.statuses.append(intern(status))
            if status != OPEN:
                tally.seconds.append(max(ended - started, 0))
            if cost is not None:
                tally.costs.append(cost)
            tally.input_tokens += read
            tally.output_tokens += written
            tally.total_tokens += tokens
            tally.unpriced += is_unpriced

    await access.connection.index.count(
        replace(in_mesh(access, wanted), since=since, until=until), add
    )
    return Stats(
        since=datetime.fromtimestamp(since, UTC),
        until=datetime.fromtimestamp(until, UTC),
        bucket_seconds=width,
        total=Figures(**_summed(tallies)),
        buckets=[
            Bucket(start=datetime.fromtimestamp(since + number * width, UTC), **_summed([tally]))
            for number, tally in enumerate(tallies)
        ],
    )


def _summed(tallies: Sequence[_Tally]) -> dict[str, Any]:
    statuses = Counter(chain.from_iterable(tally.statuses for tally in tallies))
    seconds = sorted(chain.from_iterable(tally.seconds for tally in tallies))
    costs = [sum(tally.costs) for tally in tallies if tally.costs]
    return {
        "runs": statuses.total(),
        **{status: statuses[status] for status in ("completed", "failed", "cancelled", OPEN)},
        "median_seconds": _percentile(seconds, 50),
        "p95_seconds": _percentile(seconds, 95),
        "input_tokens": int(sum(tally.input_tokens for tally in tallies)),
        "output_tokens": int(sum(tally.output_tokens for tally in tallies)),
        "total_tokens": int(sum(tally.total_tokens for tally in tallies)),
        "cost_usd": sum(costs) if costs else None,
        "unpriced_runs": sum(tally.unpriced for tally in tallies),
    }


def _percentile(ordered: Sequence[float], percent: int) -> float | None:
    return round(ordered[ceil(len(ordered) * percent / 100) - 1], 6) if ordered else None

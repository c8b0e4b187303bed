"""Reads of a row what a search needs. Most rows are never shown, and validating costs far more."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from pydantic_core import from_json

from calfkit_client.index.search import OPEN

MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError)
_START = re.compile(rb'"at": ?(\d+(?:\.\d+)?(?:e[+-]?\d+)?)')
"""In a row that has a `start`, no other `at` comes before the one in it."""

Figures: TypeAlias = tuple[float, str, float, float, float, float, float | None, bool]
"""A run's start, status and end; its input, output and total tokens; the cost of its turns that
have a price, and whether any has none."""


class SeenCall(NamedTuple):
    """A node of this kind and name called a topic, or handed a run off to it."""

    kind: str
    node: str
    topic: str
    hands_off: bool


class Glance(NamedTuple):
    run: tuple[Any, ...] | None
    """The columns of the cache's `runs`, unless the row is a callee's."""
    calls: list[tuple[float, str, str, str, bool]]
    """The minute of each, and then as `SeenCall`."""

    @classmethod
    def at(cls, value: bytes) -> "Glance":
        row = from_json(value, allow_inf_nan=False)
        return cls(_run_in(row) if row.get("start") else None, _calls_in(row))


def newest_start(values: Iterable[bytes]) -> float:
    """Give a time after which none of these rows' runs began, without parsing them."""
    return max((float(found[1]) for found in map(_START.search, values) if found), default=0)


def _run_in(row: dict[str, Any]) -> tuple[Any, ...]:
    start, spent = row["start"], row.get("spent") or {}
    usage, conversation = spent.get("usage") or {}, start.get("conversation")
    tokens = float(usage.get("input_tokens") or 0), float(usage.get("output_tokens") or 0)
    whole_cost = usage.get("cost_usd")
    cost = spent.get("priced_part_usd") if whole_cost is None else whole_cost
    return (
        str(row["correlation_id"]),
        str(start["agent"]),
        str(start["frame_id"]),
        str(row["end"]["status"]) if "end" in row else OPEN,
        float(start["at"]),
        float(row.get("handoffs", 0)),
        float(row["step"]),
        float(row["timing"].get("ended", 0)),
        None if conversation is None else str(conversation),
        *tokens,
        float(usage.get("total_tokens") or sum(tokens)),
        None if cost is None else float(cost),
        whole_cost is None and any(tokens),
    )


def _calls_in(row: dict[str, Any]) -> list[tuple[float, str, str, str, bool]]:
    batch, handoff = row.get("batch"), row.get("handoff")
    if not (batch or handoff):
        return []
    caller = float(row["timing"]["began"]) // 60, str(row["kind"]), str(row["node"])
    callees = [(c.get("topic"), bool(c.get("takes_over"))) for c in (batch or {}).values()]
    return [(*caller, str(topic), away) for topic, away in [*callees, (handoff, True)] if topic]

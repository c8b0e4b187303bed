"""What a run may spend, and what it has spent."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import Field

from calfkit_core.events import Usage
from calfkit_core.limits import DEFAULT_MAX_TURNS
from calfkit_core.values import Frozen

_Cap = TypeVar("_Cap", int, float)


@dataclass(frozen=True, slots=True)
class Budget:
    """Caps on a whole run, its consults and handoffs included. Checked before each model turn."""

    max_turns: int = DEFAULT_MAX_TURNS
    max_tokens: int | None = None
    max_cost_usd: float | None = None

    def __post_init__(self) -> None:
        for name, kind in ("max_turns", int), ("max_tokens", int), ("max_cost_usd", int | float):
            cap = getattr(self, name)
            if cap is None and name != "max_turns":
                continue
            if not _is_amount(cap, kind):
                raise ValueError(f"Budget({name}={cap!r}) is not valid. Use a number of 0 or more.")


@dataclass(frozen=True, slots=True)
class Pricing:
    """What an agent's model costs, in US dollars. A cache price left out is that of input."""

    input_per_million: float
    output_per_million: float
    cache_read_per_million: float | None = None
    cache_write_per_million: float | None = None

    def __post_init__(self) -> None:
        cached = (self.cache_read_per_million, self.cache_write_per_million)
        rates = (
            self.input_per_million,
            self.output_per_million,
            *(r for r in cached if r is not None),
        )
        if not all(map(_is_amount, rates)):
            raise ValueError(f"{self!r} is not valid. Use numbers of 0 or more.")


class Spend(Frozen):
    """The model turns that a frame and its callees took, and their usage."""

    turns: int = 0
    usage: Usage = Usage()
    priced_part_usd: float | None = Field(
        default=None, description="If some turns have no price, what the others cost."
    )

    @property
    def has_unpriced_turns(self) -> bool:
        counted_only = self.usage.cost_usd is None and _tokens(self) > 0
        return counted_only or self.priced_part_usd is not None

    @property
    def known_cost_usd(self) -> float:
        return self.usage.cost_usd or self.priced_part_usd or 0.0

    def __add__(self, other: "Spend") -> "Spend":
        total = Spend(turns=self.turns + other.turns, usage=self.usage + other.usage)
        if total.usage.cost_usd is None and self.priced_part_usd is other.priced_part_usd is None:
            return total
        if not (self.has_unpriced_turns or other.has_unpriced_turns):
            return total
        # A part of the cost must not pass for the whole.
        return Spend(
            turns=total.turns,
            usage=replace(total.usage, cost_usd=None),
            priced_part_usd=self.known_cost_usd + other.known_cost_usd,
        )


class Share(Frozen):
    """Says that a call's budget is one part of a whole, so that its caller may have more."""

    caps: Budget | None = Field(default=None, description="Of the agents that handed it on.")
    earlier: Spend = Field(default=Spend(), description="Spent before its share was last raised.")


def spent_since(before: Spend, after: Spend) -> Spend | None:
    """Return what was added to `before`, if anything."""
    a, b = after.usage, before.usage
    cost = after.known_cost_usd - before.known_cost_usd
    usage = Usage(
        _gain(b.input_tokens, a.input_tokens),
        _gain(b.output_tokens, a.output_tokens),
        _gain(b.total_tokens, a.total_tokens),
        round(cost, 12) if cost > 0 else None,
    )
    added = Spend(turns=after.turns - before.turns, usage=usage)
    if usage.cost_usd and after.has_unpriced_turns and not before.has_unpriced_turns:
        return Spend(
            turns=added.turns, usage=replace(usage, cost_usd=None), priced_part_usd=usage.cost_usd
        )
    return added if added.turns or _tokens(added) or usage.cost_usd else None


def _gain(before: int | None, after: int | None) -> int | None:
    return None if after is None else after - (before or 0)


def tighter(a: Budget | None, b: Budget | None) -> Budget | None:
    if a is None or b is None:
        return a or b
    return Budget(
        min(a.max_turns, b.max_turns),
        _lower(a.max_tokens, b.max_tokens),
        _lower(a.max_cost_usd, b.max_cost_usd),
    )


def share(budget: Budget, spent: Spend, branches: int, place: int = 0) -> Budget:
    """Give the branch at `place` its part of what is left. The parts add up to no more."""

    def part(left: int) -> int:
        return max(left - place + branches - 1, 0) // branches

    tokens, cost = budget.max_tokens, budget.max_cost_usd
    return Budget(
        part(budget.max_turns - spent.turns),
        None if tokens is None else part(tokens - _tokens(spent)),
        None if cost is None else max(cost - spent.known_cost_usd, 0) / branches,
    )


def exhausted(budget: Budget, spent: Spend) -> str | None:
    """Name the cap that leaves no room for another turn, if there is one."""
    used = {
        "max_turns": spent.turns,
        "max_tokens": _tokens(spent),
        "max_cost_usd": spent.known_cost_usd,
    }
    caps = ((name, getattr(budget, name)) for name in used)
    return next((name for name, cap in caps if cap is not None and used[name] >= cap), None)


def _tokens(spent: Spend) -> int:
    usage = spent.usage  # A backend may report the total or its two parts, and not both.
    return max(usage.total_tokens or 0, (usage.input_tokens or 0) + (usage.output_tokens or 0))


def _is_amount(value: Any, kind: Any = int | float) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and 0 <= value < math.inf


def _lower(a: _Cap | None, b: _Cap | None) -> _Cap | None:
    return b if a is None else a if b is None else min(a, b)

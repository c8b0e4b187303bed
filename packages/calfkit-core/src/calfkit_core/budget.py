"""What a run may spend, and what it has spent."""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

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
    """What an agent's model costs, in US dollars."""

    input_per_million: float
    output_per_million: float

    def __post_init__(self) -> None:
        if not (_is_amount(self.input_per_million) and _is_amount(self.output_per_million)):
            raise ValueError(f"{self!r} is not valid. Use numbers of 0 or more.")


class Spend(Frozen):
    """The model turns that a frame and its callees took, and their usage."""

    turns: int = 0
    usage: Usage = Usage()

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(turns=self.turns + other.turns, usage=self.usage + other.usage)


def priced(usage: Usage, pricing: Pricing | None) -> Usage:
    if pricing is None or (usage.input_tokens is None and usage.output_tokens is None):
        return usage
    read = (usage.input_tokens or 0) * pricing.input_per_million
    written = (usage.output_tokens or 0) * pricing.output_per_million
    return replace(usage, cost_usd=(read + written) / 1e6)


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
        None if cost is None else max(cost - (spent.usage.cost_usd or 0), 0) / branches,
    )


def exhausted(budget: Budget, spent: Spend) -> str | None:
    """Name the cap that leaves no room for another turn, if there is one."""
    used = {
        "max_turns": spent.turns,
        "max_tokens": _tokens(spent),
        "max_cost_usd": spent.usage.cost_usd or 0,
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

"""What tokens cost: at given prices, or at the list prices that pydantic-ai comes with."""

from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from math import isclose
from typing import NamedTuple

from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RequestUsage

from calfkit_core.budget import Pricing


class Tokens(NamedTuple):
    """Those that were read from a cache, or written to one, are part of the input."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int

    @property
    def uncached(self) -> int:
        return self.input_tokens - self.cache_read_tokens - self.cache_write_tokens

    def cost_at(self, pricing: Pricing) -> float:
        inputs = [
            (max(self.uncached, 0), None),
            (self.cache_read_tokens, pricing.cache_read_per_million),
            (self.cache_write_tokens, pricing.cache_write_per_million),
        ]
        cost = sum(n * (pricing.input_per_million if rate is None else rate) for n, rate in inputs)
        return (cost + self.output_tokens * pricing.output_per_million) / 1e6


_SAMPLE = Tokens(1000, 100, 10, 1)
_RATES = "input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok"
_PLAIN = {*Tokens._fields, "details"}


def list_price(response: ModelResponse) -> float | None:
    used = response.usage
    if used.cost is not None:
        return float(used.cost)
    tokens = Tokens(*(getattr(used, name) for name in Tokens._fields))
    has_other_counts = any(count for name, count in vars(used).items() if name not in _PLAIN)
    try:
        if (
            not has_other_counts
            and tokens.uncached >= 0
            and (flat := _flat_prices(_terms(response)))
        ):
            return float(f"{tokens.cost_at(flat):.13g}")  # As decimal arithmetic would have it.
        return float(response.cost().total_price)
    except (LookupError, ValueError):
        return None


class _Terms(NamedTuple):
    """All that a list price depends on, but the counts."""

    model_name: str | None
    provider_name: str | None
    provider_url: str | None
    pricing_provider: str | None
    timestamp: datetime
    provider_details: tuple[tuple[str, object], ...]


def _terms(response: ModelResponse) -> _Terms:
    details = (response.provider_details or {}).items()
    return _Terms(
        response.model_name,
        response.provider_name,
        response.provider_url,
        response.pricing_provider,
        response.timestamp.replace(second=0, microsecond=0),
        tuple((name, value) for name, value in details if isinstance(value, str | int | float)),
    )


@lru_cache(256)
def _flat_prices(terms: _Terms) -> Pricing | None:
    """Give the prices if they have no tiers and no fee. Asking each time costs a turn 0.2 ms."""
    fields = terms._asdict()
    fields["provider_details"] = dict(terms.provider_details)
    try:
        sample = ModelResponse([], usage=RequestUsage(**_SAMPLE._asdict()), **fields).cost()
    except ValueError:  # Which may be for the sample's cached tokens alone.
        return None
    listed = vars(sample.model_price)
    if not all(isinstance(price, Decimal | None) for price in listed.values()):
        return None
    given, made, read, written = (listed.get(name) for name in _RATES)
    cached = (None if rate is None else float(rate) for rate in (read, written))
    flat = Pricing(float(given or 0), float(made or 0), *cached)
    return flat if isclose(_SAMPLE.cost_at(flat), sample.total_price) else None

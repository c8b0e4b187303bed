"""What a turn cost: at the user's prices, or else at those that pydantic-ai comes with."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from calfkit_core.budget import Pricing
from calfkit_core.events import Usage
from calfkit_turns.members import members_of
from calfkit_turns.prices import Tokens, list_price


@dataclass(frozen=True, slots=True)
class Bill:
    """A turn's usage, with what else its price depends on. Cached tokens are part of the input."""

    usage: Usage | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    list_price: float | None = None

    def __add__(self, other: "Bill") -> "Bill":
        if self.usage is None or other.usage is None:
            return self if self.usage else other
        a, b = self.list_price, other.list_price
        return Bill(
            self.usage + other.usage,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            None if a is None or b is None else a + b,
        )

    def priced(self, pricing: Pricing | None) -> Usage | None:
        usage = self.usage
        if usage is None or (usage.input_tokens is None and usage.output_tokens is None):
            return usage
        if pricing is None:
            return replace(usage, cost_usd=self.list_price) if usage.cost_usd is None else usage
        counts = usage.input_tokens or 0, usage.output_tokens or 0
        tokens = Tokens(*counts, self.cache_read_tokens, self.cache_write_tokens)
        return replace(usage, cost_usd=tokens.cost_at(pricing))


def bill_for(response: ModelResponse) -> Bill:
    """Count a response, and those that a `FallbackModel` paid for and turned down."""
    rejected = [
        ModelResponse(
            [], usage=one.usage, model_name=one.model_name, provider_name=one.provider_name
        )
        for one in response.failed_attempts or ()
        if one.usage
    ]
    return reduce(add, map(_bill, [*rejected, response]))


def has_list_price(model: Model | str) -> bool:
    named: list[tuple[str, str, str | None]]
    if isinstance(model, str):
        provider, _, name = model.partition(":")
        named = [(name, provider, None)]
    else:
        named = [(one.model_name, one.system, one.base_url) for one in members_of(model)]
    usage = RequestUsage(input_tokens=1)
    samples = (
        ModelResponse([], usage=usage, model_name=name, provider_name=system, provider_url=url)
        for name, system, url in named
    )
    return all(list_price(sample) is not None for sample in samples)


def _bill(response: ModelResponse) -> Bill:
    used = response.usage
    # pydantic-ai writes 0 for a count that the provider left out.
    if not (used.input_tokens or used.output_tokens):
        return Bill()
    usage = Usage(used.input_tokens or None, used.output_tokens or None, used.total_tokens)
    return Bill(usage, used.cache_read_tokens, used.cache_write_tokens, list_price(response))


_bills: ContextVar[list[Bill]] = ContextVar("calfkit_bills")


@contextmanager
def itemised() -> Iterator[list[Bill]]:
    """Collect the bills of the backends that run inside, since a `TurnEnd` has only the totals."""
    bills: list[Bill] = []
    token = _bills.set(bills)
    try:
        yield bills
    finally:
        _bills.reset(token)


def itemise(bill: Bill) -> None:
    _bills.get([]).append(bill)

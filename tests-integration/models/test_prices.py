"""What a turn costs, at the user's prices or at the listed ones."""

from datetime import UTC, datetime
from itertools import product

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot
from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RequestUsage

from calfkit import Budget, FaultTypes, OpenAIModelClient, Pricing, StatelessAgent
from calfkit_turns.prices import list_price
from harness.provider import APIS, Reply, call

CACHED = Reply("Hi.", usage=(101_000, 200), cached=(100_000, 0))


async def cost_of(host, model, **options):
    return (await host.run(model, **options)).usage.cost_usd


@pytest.mark.parametrize("api", APIS)
async def test_cached_input_is_priced_as_billed(host, provider, api):
    provider.script = [CACHED]
    pricing = Pricing(3, 15, cache_read_per_million=0.3)
    cost = await cost_of(host, provider.client(api), pricing=pricing)
    assert cost == pytest.approx(0.003 + 0.03 + 0.003)


@pytest.mark.parametrize(("rates", "expected"), [((0, 3.75), 0.3 + 3.75), ((), 3.3 + 3)])
async def test_cache_price_that_is_left_out_is_that_of_input(host, provider, rates, expected):
    provider.script = [Reply("Hi.", usage=(2_100_000, 0), cached=(1_000_000, 1_000_000))]
    cost = await cost_of(host, provider.client("anthropic"), pricing=Pricing(3, 15, *rates))
    assert cost == pytest.approx(expected)


@pytest.mark.parametrize("api", APIS)
async def test_known_model_needs_no_pricing(host, provider, api):
    provider.script, model = [CACHED], provider.client(api)
    used = Usage(input_tokens=101_000, cache_read_tokens=100_000, output_tokens=200)
    listed = calc_price(used, model.model_name, provider_id=model.system).total_price
    cost = await cost_of(host, model, budget=Budget(max_cost_usd=5))
    assert cost == pytest.approx(float(listed))


def test_remembered_list_prices_are_those_of_the_list():
    def listed(response):
        try:
            return float(response.cost().total_price)
        except (LookupError, ValueError):
            return None

    models = [(maker.id, model) for maker in get_snapshot().providers for model in maker.models]
    varying = [each for each in models if each[1].price_variants or type(each[1].prices) is list]
    uses = [
        {"input_tokens": 12_345, "output_tokens": 678},
        {"input_tokens": 900_000, "cache_read_tokens": 70_000, "cache_write_tokens": 5000},
        {"input_tokens": 500, "input_audio_tokens": 300, "output_tokens": 9},
        {"input_tokens": 5, "cache_read_tokens": 70},
    ]
    terms = [(0, {}), (12, {}), (12, {"service_tier": "priority"})]
    for (maker, model), (hour, details), use in product(models[::50] + varying[::5], terms, uses):
        response = ModelResponse(
            [],
            usage=RequestUsage(**use),
            model_name=model.id,
            provider_name=maker,
            provider_details=details,
            timestamp=datetime(2026, 12, 1, hour, 15, 30, tzinfo=UTC),
        )
        assert list_price(response) == pytest.approx(listed(response)), response


async def test_unknown_model_has_no_cost_and_takes_no_cost_cap(host, provider):
    provider.script = ["Hi."]
    model = OpenAIModelClient("our-own-7b", base_url=f"{provider.url}/v1")
    assert await cost_of(host, model) is None
    assert "pricing=Pricing" in (await host.fault(model, budget=Budget(max_cost_usd=5))).message


@pytest.mark.parametrize("provider_name", ["openai", "openai-chat", "openai-responses"])
def test_model_that_is_named_by_a_string_is_looked_up_too(provider_name):
    capped = Budget(max_cost_usd=5)
    StatelessAgent("desk", model_client=f"{provider_name}:gpt-4.1", budget=capped)
    with pytest.raises(ValueError, match="pricing=Pricing"):
        StatelessAgent("desk", model_client=f"{provider_name}:our-own-7b", budget=capped)


@pytest.mark.parametrize("host", ["whole", "streamed"], indirect=True)
async def test_cost_cap_stops_a_run_whose_turns_report_no_tokens(host, provider):
    provider.script = lambda request: Reply(calls=[call("refund", euros=1)], usage=None)
    report = await host.fault(provider.client(), budget=Budget(max_cost_usd=5))
    assert (report.error_type, len(provider.requests)) == (FaultTypes.BUDGET_EXCEEDED, 1)
    assert "reported no tokens" in report.message

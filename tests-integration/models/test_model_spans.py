"""A model turn's span and metrics. OpenTelemetry is set up once a process, so one is started."""

import json
import os
import subprocess
import sys

import pytest

from harness.provider import Failure, Provider, Reply

PROGRAM = """
import asyncio, json
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic_ai.models.instrumented import InstrumentedModel
from calfkit import Agent, AnthropicModelClient, OpenAIModelClient
from calfkit.testing import MemoryMesh

trace.set_tracer_provider(tracer := TracerProvider())
tracer.add_span_processor(SimpleSpanProcessor(spans := InMemorySpanExporter()))
metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))

async def spans_of(model, prompt="Go", **options):
    spans.clear()
    agent = Agent("desk", model_client=model, retry=None, on_node_error=lambda ctx, fault: "Sorry.")
    async with MemoryMesh(agent) as client:
        await client.agent("desk").execute(prompt, **options)
    return [{"name": span.name, **span.attributes} for span in spans.get_finished_spans()]

async def main():
    openai = OpenAIModelClient("gpt-4.1", max_tokens=64)
    anthropic = AnthropicModelClient("claude-x")
    found = {
        "openai": await spans_of(openai),
        "failed": await spans_of(openai, "Fail"),
        "anthropic": await spans_of(anthropic),
        "streamed": await spans_of(anthropic, progress=True),
        "string": await spans_of("anthropic:claude-sonnet-4-6"),
        "instrumented": await spans_of(InstrumentedModel(openai)),
    }
    [resource] = json.loads(reader.get_metrics_data().to_json())["resource_metrics"]
    [ours] = [s["metrics"] for s in resource["scope_metrics"] if s["scope"]["name"] == "calfkit"]
    print(json.dumps(found | {metric["name"]: metric["data"]["data_points"] for metric in ours}))

asyncio.run(main())
"""
pytestmark = pytest.mark.xdist_group("model-spans")


@pytest.fixture(scope="module")
def exported():
    reply = Reply("Hi.", cached=(4, 0))
    with Provider(lambda request: Failure(400) if request.prompt == "Fail" else reply) as provider:
        return json.loads(
            subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | provider.env)
        )


@pytest.mark.parametrize("run", ["openai", "anthropic", "streamed", "string", "instrumented"])
def test_tokens_of_one_request_are_on_one_span(exported, run):
    for name, count in ("input_tokens", 10), ("output_tokens", 5):
        counts = [span.get(f"gen_ai.usage.{name}") for span in exported[run]]
        assert list(filter(None, counts)) == [count]


def test_span_follows_the_conventions(exported):
    [span] = [span for span in exported["openai"] if span["name"] == "chat gpt-4.1"]
    expected = {
        "gen_ai.request.max_tokens": 64,
        "gen_ai.response.model": "gpt-4.1",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.cache_read.input_tokens": 4,
        "server.address": "127.0.0.1",
    }
    assert {name: span.get(name) for name in expected} == expected


def test_histograms_have_the_conventions_buckets_and_count_failures(exported):
    durations = exported["gen_ai.client.operation.duration"]
    seconds = durations[0]["explicit_bounds"]
    tokens = exported["gen_ai.client.token.usage"][0]["explicit_bounds"]
    assert (seconds[:3], seconds[-1]) == ([0.01, 0.02, 0.04], 81.92)
    assert (tokens[:3], tokens[-1]) == ([1, 4, 16], 67_108_864)
    assert [point["count"] for point in durations if "error.type" in point["attributes"]] == [1]

"""Runs a mesh under an OpenTelemetry SDK, which a process can set only once, and prints JSON."""

import asyncio
import json

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from calfkit import Interactive, StatelessAgent, Worker, agent_tool
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.broker.transport import TopicPartition
from calfkit_worker.testing.broker import MemoryBroker
from harness.control import Hold, results_in
from harness.virtual_time import Link, in_virtual_time, virtual_now

TRACEPARENTS = [b"00-" + b"a" * 32 + b"-" + b"b" * 16 + b"-01", b"\xff not a trace"]

reader, spans, tracing = InMemoryMetricReader(), InMemorySpanExporter(), TracerProvider()
hold, found = Hold(), {}


@agent_tool
async def refund() -> str:
    return await hold("paid")


async def respond(request):
    return "Done." if results_in(request) else tool_call("refund")


async def prompt_from(record):
    return record.json()


def agent(name, **options):
    return StatelessAgent(name, model_client=ScriptedModel(respond), tools=[refund], **options)


async def measure(moment):
    await asyncio.sleep(15)
    found[moment] = [
        [metric.name, dict(point.attributes), getattr(point, "value", None)]
        for scope in reader.get_metrics_data().resource_metrics[0].scope_metrics
        for metric in scope.metrics
        for point in metric.data.data_points
    ]


@in_virtual_time
async def main():
    broker = MemoryBroker(virtual_now)
    link, tickets = Link(broker), TopicPartition("tickets", 0)
    triage = agent("triage", subscribe_topics="tickets", prompt_from=prompt_from)
    nodes = [agent("desk"), agent("careful", permission=Interactive()), triage, refund]
    async with Link(broker).client() as client, Worker(link.client(), nodes):
        for name in ("desk", "desk", "desk", "careful"):
            await client.agent(name).send("Refund")
        link.forbidden.add("agent.triage.private.input")
        for traceparent in TRACEPARENTS:
            broker.append(tickets, None, b'"Refund"', [("traceparent", traceparent)])
        broker.append(tickets, None, b"not JSON")
        await measure("held up")
        link.forbidden.clear()
        hold.release()
        await measure("done")
    await measure("stopped")


if __name__ == "__main__":
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(tracing)
    metrics.set_meter_provider(MeterProvider([reader]))
    main()
    found["spans"] = [json.loads(span.to_json()) for span in spans.get_finished_spans()]
    print(json.dumps(found))

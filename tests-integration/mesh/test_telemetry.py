import json
import logging
import subprocess
import sys
from collections import Counter

import pytest

from calfkit import NodeFaultError, StatelessAgent
from calfkit.testing import MemoryMesh, ScriptedModel
from harness import unique
from harness.provider import Provider, by_turn, call

pytestmark = pytest.mark.xdist_group("tansu")

PROGRAM = """
import asyncio, sys
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
from calfkit import (
    Client, OpenAIModelClient, StatelessAgent, Worker, agent_tool, consumer, surface_to_model
)

role, address, name = sys.argv[1:]
spans = TracerProvider(resource=Resource({"service.name": role}))
one_line = ConsoleSpanExporter(formatter=lambda span: f"SPAN {span.to_json(indent=None)}\\n")
spans.add_span_processor(SimpleSpanProcessor(one_line))
trace.set_tracer_provider(spans)
reader = InMemoryMetricReader()
metrics.set_meter_provider(MeterProvider([reader]))

@agent_tool(name=name)
def look_up(card: str) -> str:
    if card == "lost-card":
        raise KeyError(card)
    return "private-balance"

@consumer(name=name, subscribe_topics=look_up.publish_topic)
def audit(ctx):
    print("audited")

async def main():
    async with Client.connect(address) as client:
        if role == "client":
            return await client.agent(name).execute("private-prompt", correlation_id="run-1")
        node = look_up if role == "tool" else StatelessAgent(
            name,
            model_client=OpenAIModelClient("gpt-4.1"),
            tools=[look_up],
            on_tool_error=surface_to_model(),
        )
        worker = Worker(client, [node, audit] if role == "tool" else [node])
        worker.after_startup(lambda ctx: print("ready"))
        await worker.run()
        print("METRICS", reader.get_metrics_data().to_json(indent=None))

asyncio.run(main())
"""
SCRIPT_SECRETS = ["private-prompt", "private-card", "private-balance", "private-answer"]


@pytest.fixture
def traced_run(tansu_broker, processes):
    """Make one run across three processes, and return all that they exported."""

    async def run(**env):
        name = unique("traced")
        turns = [call(name, card="private-card"), call(name, card="lost-card"), "private-answer"]
        with Provider(by_turn(turns)) as provider:

            def start(role):
                arguments = role, tansu_broker.address, name
                return processes.start(PROGRAM, *arguments, env=provider.env | env, ready=None)

            workers = [await start("agent"), await start("tool")]
            for worker in workers:
                await worker.wait_for("ready\n")
            assert await (await start("client")).wait() == 0
            await workers[1].wait_for("audited", count=2)
            assert [await worker.stop() for worker in workers] == [0, 0]
        return name, "".join(process.output for process in processes.started)

    return run


def exported(output, kind):
    lines = (line.partition(" ") for line in output.splitlines())
    return [json.loads(rest) for first, _, rest in lines if first == kind]


def points(output, name):
    return [
        point
        for export in exported(output, "METRICS")
        for scope in export["resource_metrics"][0]["scope_metrics"]
        for metric in scope["metrics"]
        if metric["name"] == name
        for point in metric["data"]["data_points"]
    ]


async def test_three_processes_make_one_trace_and_metrics_without_any_content(traced_run):
    name, output = await traced_run()

    spans = exported(output, "SPAN")
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    assert len({span["context"]["trace_id"] for span in spans}) == 1
    send, agent = f"send agent.{name}.private.input", f"invoke_agent {name}"
    assert Counter(
        (span["resource"]["attributes"]["service.name"], span["name"], names.get(span["parent_id"]))
        for span in spans
    ) == {
        ("client", send, None): 1,
        ("agent", agent, send): 3,
        ("agent", "chat gpt-4.1", agent): 3,
        ("tool", f"execute_tool {name}", agent): 2,
        ("tool", f"process {name}", f"execute_tool {name}"): 2,
    }
    [failed] = [span for span in spans if span["status"]["status_code"] == "ERROR"]
    assert failed["attributes"]["error.type"] == "calf.exception"
    assert failed["attributes"]["calfkit.correlation_id"] == "run-1"
    chat = next(span["attributes"] for span in spans if span["name"] == "chat gpt-4.1")
    assert (chat["gen_ai.provider.name"], chat["gen_ai.usage.input_tokens"]) == ("openai", 10)
    assert not [text for text in [*SCRIPT_SECRETS, "lost-card"] if text in json.dumps(spans)]

    assert sorted(point["value"] for point in points(output, "calfkit.steps")) == [3, 4]
    assert sorted(point["count"] for point in points(output, "calfkit.step.duration")) == [3, 4]
    assert [point["value"] for point in points(output, "calfkit.faults")] == [1]
    assert [point["value"] for point in points(output, "calfkit.frames.open")] == [0]
    tokens = points(output, "gen_ai.client.token.usage")
    assert {p["attributes"]["gen_ai.token.type"]: p["sum"] for p in tokens} == {
        "input": 30,
        "output": 15,
    }


@pytest.mark.slow
async def test_content_is_traced_when_asked_for(traced_run):
    _, output = await traced_run(OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=" True ")
    spans = json.dumps(exported(output, "SPAN"))
    assert all(text in spans for text in SCRIPT_SECRETS)


async def test_log_records_carry_the_correlation_id(caplog):
    def broken(ctx, fault):
        raise RuntimeError("The handler is broken too.")

    agent = StatelessAgent("a", model_client=ScriptedModel([KeyError("x")]), on_node_error=broken)
    caplog.set_level(logging.WARNING)
    async with MemoryMesh(agent) as client:
        with pytest.raises(NodeFaultError):
            await client.agent("a").execute("?", correlation_id="run-1")
    assert {record.correlation_id for record in caplog.records} == {"run-1"}


def test_library_configures_no_logging():
    program = """
import logging
from calfkit import *
Worker(Client.connect())
loggers = [logging.root, *(
    logging.getLogger(name) for name in list(logging.root.manager.loggerDict) if "calfkit" in name
)]
print(len(loggers) > 1, [(l.name, l.level) for l in loggers if l.handlers or l.level])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == f"True [('root', {logging.WARNING})]\n"

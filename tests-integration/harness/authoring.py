"""Small nodes, and one run of them in memory."""

import pytest

from calfkit import Agent, NodeDef, NodeFaultError, consumer
from calfkit.models import Call
from calfkit.testing import MemoryMesh, ScriptedModel


def topic_of(name):
    return f"agent.{name}.private.input"


def node(name, run, *, subscribe_topics=None, **options):
    """A custom node whose body is the plain or async function `run(ctx)`."""
    kind = type("Custom", (NodeDef,), {"run": staticmethod(run)})
    return kind(node_id=name, subscribe_topics=subscribe_topics, **options)


def raises(error):
    """A body or seam that raises `error`."""

    def fail(*arguments):
        raise error

    return fail


def caller(*callees, name="caller", **options):
    """A node that calls these nodes by name, and answers with the list of their results."""

    def run(ctx):
        if ctx.delivery_kind != "call":
            return [result.value for result in ctx.callee_results]
        calls = [Call(topic_of(callee), ctx.state, tag=callee) for callee in callees]
        return calls[0] if len(calls) == 1 else calls

    return node(name, run, **options)


def agent(*script, name="agent", **options):
    """An agent, and its scripted model."""
    model = ScriptedModel(script)
    return Agent(name, model_client=model, **options), model


def watcher(topic, name="watcher", **options):
    """A consumer, and the list to which it adds each context."""
    seen = []
    return consumer(subscribe_topics=topic, name=name, **options)(seen.append), seen


async def result_of(first, *others, output_type=object, max_message_bytes=2**22, **options):
    """Serve the nodes, and run the first."""
    async with MemoryMesh(first, *others, max_message_bytes=max_message_bytes) as client:
        gateway = client.agent(first.name, output_type=output_type)
        return await gateway.execute("go", timeout=60, **options)


async def output_of(*nodes, **options):
    return (await result_of(*nodes, **options)).output


async def fault_of(*nodes, **options):
    with pytest.raises(NodeFaultError) as raised:
        await result_of(*nodes, **options)
    return raised.value.report


def types_in(report):
    return [each.error_type for each in report.walk()]

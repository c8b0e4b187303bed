import pytest

from calfkit import StatelessAgent, agent_tool, consumer
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.control.deadletters import read_dead_letters
from calfkit_worker.testing.broker import MemoryBroker
from harness.control import results_in
from harness.virtual_time import Link, virtual_now


@pytest.fixture
def broker():
    return MemoryBroker(virtual_now)


@pytest.fixture
def link(broker):
    return Link(broker)


@pytest.fixture
def connect(broker):
    """Gives a client with a link of its own."""
    return lambda **options: Link(broker).client(**options)


@pytest.fixture
def asked():
    """The prompt of each request that any agent's model got."""
    return []


@pytest.fixture
def agent(asked):
    """Makes an agent that calls its tool if it has one, and then quotes the prompt."""

    async def respond(request):
        asked.append(prompt := request.messages[0].content)
        if prompt == "Fail":
            raise KeyError("no such order")
        wants_tool = request.tools and not results_in(request)
        return tool_call(*request.tools) if wants_tool else f"Re: {prompt}"

    return lambda name="desk", **options: StatelessAgent(
        name, model_client=ScriptedModel(respond), **options
    )


@pytest.fixture
def refund(hold):
    """A tool that answers once `hold` is released."""

    @agent_tool
    async def refund() -> str:
        return await hold("paid")

    return refund


@pytest.fixture
def triage(agent):
    async def prompt_from(record):
        return record.text()

    return agent(
        "triage", subscribe_topics="tickets", publish_topic="answers", prompt_from=prompt_from
    )


@pytest.fixture
def published():
    return []


@pytest.fixture
def sink(published):
    @consumer(subscribe_topics="answers")
    async def sink(ctx):
        published.append(ctx.fault or ctx.output)

    return sink


@pytest.fixture
def file(broker):
    """Writes tickets across the topic's partitions, as another system would."""

    def file(*texts, headers=()):
        count = len(broker.partitions("tickets"))
        for n, text in enumerate(texts):
            broker.append(TopicPartition("tickets", n % count), None, text.encode(), headers)
        return sorted(f"Re: {text}" for text in texts)

    return file


@pytest.fixture
def dead_letters(broker):
    return lambda: read_dead_letters(Link(broker))

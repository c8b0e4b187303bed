import pytest

from calfkit import Agent, agent_tool
from calfkit.testing import ScriptedModel, tool_call


@pytest.fixture
def live(broker):
    """Gives what compaction would leave of a topic."""

    def live(topic):
        latest = {record.key: record.value for record in broker.logs[topic, 0].records}
        return {key: value for key, value in latest.items() if value is not None}

    return live


@pytest.fixture
def keys():
    """The idempotency keys that `pay` was run with."""
    return []


@pytest.fixture
def desk(keys):
    """Makes an agent that pays `rounds` times and then answers, and its tool."""

    def desk(rounds=1, receipt="paid", **options):
        @agent_tool(repeat_safe=False)
        async def pay(ctx) -> str:
            keys.append(ctx.idempotency_key)
            return receipt

        def respond(request):
            model.requests.clear()
            paid = sum(message.role == "tool" for message in request.messages)
            return tool_call("pay") if paid < rounds else "Done."

        model = ScriptedModel(respond)
        return [Agent("desk", model_client=model, tools=[pay], **options), pay]

    return desk

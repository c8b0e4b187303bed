"""Whatever the type, a caller gets what the agent validated, and a consumer what JSON shows."""

import json

import pytest
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from calfkit import Agent, consumer
from calfkit.testing import MemoryMesh
from harness import eventually
from harness.control import records_in
from harness.samples.output_types import Types, anatomy


def answering(made):
    def respond(messages, info):
        written, tool = made.write(), info.output_tools[0]
        assert len(messages) == 1, messages[-1].parts[0].content
        if isinstance(written, tuple):
            return ModelResponse([ToolCallPart(*written)])
        if len(info.output_tools) > 1:
            return ModelResponse([ToolCallPart("final_result", {"response": written})])
        key = tool.outer_typed_dict_key
        return ModelResponse([ToolCallPart(tool.name, {key: written} if key else written)])

    return FunctionModel(respond)


@pytest.mark.parametrize("seed", range(100))
async def test_caller_and_consumer_get_what_the_agent_validated(seed):
    hides = seed % 2 == 0
    made, copy = Types(seed, hides).output(), Types(seed, hides).output().kind
    validated, consumed = [], []
    agent = Agent(
        "clerk",
        model_client=answering(made),
        final_output_type=made.kind,
        publish_topic="answers",
        after_node=lambda ctx, output: validated.append(output),
    )

    @consumer(subscribe_topics="answers", agent_output_type=copy)
    async def reader(ctx):
        consumed.append(ctx.output)

    async with MemoryMesh(agent, reader) as client:
        result = await client.agent("clerk", output_type=made.kind).execute("Go.")
        assert result.output == validated[0]
        assert anatomy(result.output) == anatomy(validated[0])
        [record] = await eventually(lambda: records_in(client, "answers"))
        assert "hunter2" not in str(json.loads(record.value)["parts"])
        if not hides:
            await eventually(lambda: consumed)
            assert anatomy(consumed[0], private=False) == anatomy(validated[0], private=False)

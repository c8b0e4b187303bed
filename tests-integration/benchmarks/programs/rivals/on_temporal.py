"""The same agent as a Temporal workflow, with its activities, in one worker."""

import asyncio
import os
import sys

from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import (
    PydanticAIPlugin,
    PydanticAIWorkflow,
    TemporalDurability,
)
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.programs.work import INSTRUCTIONS, fetch, openai_model

agent = Agent(
    openai_model(os.environ["ENDPOINT"]),
    name="bench",
    instructions=INSTRUCTIONS,
    tools=[fetch],
    capabilities=[TemporalDurability()],
)


@workflow.defn
class Run(PydanticAIWorkflow):
    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self, prompt: str) -> str:
        return (await agent.run(prompt)).output


async def main(address):
    client = await Client.connect(address, plugins=[PydanticAIPlugin()])
    # The sandbox would import this module again for each run, which is not Temporal at its best.
    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue="bench", workflows=[Run], workflow_runner=runner):
        print("ready")
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

"""One Calfkit worker, which serves the agent, its tool or both. Its argument is a JSON object."""

import asyncio
import json
import sys

from benchmarks.programs.work import FreeModel, fetch, fetch_tomorrow
from calfkit import (
    Budget,
    Client,
    Interactive,
    OpenAIModelClient,
    ProvisioningConfig,
    StatelessAgent,
    Worker,
    agent_tool,
)


async def main(
    role, address, namespace, name, url=None, max_workers=64, parks=False, provisioning=None
):
    node = agent_tool(fetch_tomorrow if role == "sleepers" else fetch, name=name)
    nodes = [] if role == "agent" else [node]
    if role != "tool":
        agent = StatelessAgent(
            name,
            model_client=OpenAIModelClient("gpt-4.1", base_url=url) if url else FreeModel(),
            tools=[node],
            budget=Budget(max_turns=1000),
            permission=Interactive() if parks else None,
        )
        nodes.append(agent)
    config = ProvisioningConfig(**provisioning or {})
    async with Client.connect(address, namespace=namespace, provisioning=config) as client:
        worker = Worker(client, nodes, max_workers)
        worker.after_startup(lambda ctx: print("Serving."))
        await worker.run()


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))

"""An agent, its tool and their caller in one process."""

import asyncio

from calfkit import Client, OpenAIModelClient, StatelessAgent, Worker, agent_tool


@agent_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def main() -> None:
    maths = StatelessAgent("maths", model_client=OpenAIModelClient("scripted"), tools=[add])
    async with Client.connect() as client, Worker(client, [maths, add]):
        print((await client.agent("maths").execute("What is 2 + 3?")).output)


asyncio.run(main())

"""Holds a conversation with an agent that runs elsewhere."""

import asyncio

from calfkit import Client


async def main() -> None:
    async with Client.connect() as client:
        maths = client.agent("maths")
        first = await maths.execute("What is 2 + 3?")
        second = await maths.execute("Again?", message_history=first.message_history)
    print(first.output, second.output, sep="\n")


asyncio.run(main())

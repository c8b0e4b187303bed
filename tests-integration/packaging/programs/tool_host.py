"""Serves one tool."""

import asyncio
import sys

from calfkit import Client, Worker, agent_tool


@agent_tool
def add(a: int, b: int) -> str:
    """Add two numbers."""
    return f"{a + b}, by {sys.executable}"


async def main() -> None:
    async with Client.connect() as client, Worker(client, [add]):
        print("ready")
        await asyncio.Event().wait()


asyncio.run(main())

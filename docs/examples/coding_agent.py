"""A support agent that asks Codex about the code in a folder.

    npm install -g @agentclientprotocol/codex-acp
    OPENAI_API_KEY=... python coding_agent.py path/to/repository "Why do refunds round down?"

Codex must be signed in. The mesh is in memory; the same nodes run unchanged in a `Worker`.
"""

import asyncio
import sys

from calfkit import (
    Agent,
    BackendAgent,
    Messaging,
    OpenAIResponsesModelClient,
    ToolAllowlist,
    ToolResultEvent,
)
from calfkit.backends import CodexBackend
from calfkit.testing import MemoryMesh


async def main(folder: str, question: str) -> None:
    coder = BackendAgent(
        "coder",
        description="Reads our source code and explains what it does.",
        backend=CodexBackend(permission=ToolAllowlist({"read", "search"}), cwd=folder),
    )
    support = Agent(
        "support",
        system_prompt="Answer in plain words. Ask the coder how the product really behaves.",
        model_client=OpenAIResponsesModelClient("gpt-6.1-sol"),
        peers=[Messaging("coder")],
    )
    async with MemoryMesh(support, coder) as client:
        handle = await client.agent("support").start(question)
        async for event in handle.stream():
            if isinstance(event, ToolResultEvent):
                print(f"{event.emitter}: {event.name!r} {event.outcome}")
        print((await handle.result()).output)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))

"""The same agent as a Restate service, whose journal has each model turn and the tool's call."""

import asyncio
import sys

import restate
from pydantic_ai import Agent
from restate.ext.pydantic import RestateAgent

from benchmarks.programs.work import INSTRUCTIONS, fetch, openai_model


async def main(port, url):
    plain = Agent(openai_model(url), instructions=INSTRUCTIONS, tools=[fetch])
    agent, service = RestateAgent(plain, auto_wrap_tools=True), restate.Service("bench")

    @service.handler()
    async def run(ctx: restate.Context, prompt: str) -> str:
        return (await agent.run(prompt)).output

    await restate.serve(restate.app([service]), host="127.0.0.1", port=int(port))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

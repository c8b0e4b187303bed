"""A run sleeps, then waits for an outside answer and for a person. No process outlives a wait."""

import re

import pytest

from calfkit import Client
from harness import eventually, unique
from harness.control import pending

pytestmark = pytest.mark.timeout(900)

PATIENCE = 120

WORKER = """
    import asyncio, sys
    from pydantic_ai import CallDeferred
    from calfkit import Agent, Client, Interactive, Sleep, ToolAllowlist, ToolContext, Worker
    from calfkit import agent_tool
    from calfkit.testing import ScriptedModel, tool_call

    address, namespace = sys.argv[1:]

    @agent_tool
    def cool_off() -> Sleep:
        print("did: sleep")
        return Sleep(8, "Rested.")

    @agent_tool
    def sign(ctx: ToolContext) -> str:
        print("did: sign")
        print("token:", ctx.completion_token)
        raise CallDeferred()

    @agent_tool(repeat_safe=False)
    def pay(euros: int) -> str:
        print("did: pay", euros)
        return f"Paid {euros}."

    def script(request):
        told = [message.content for message in request.messages if message.role == "tool"]
        turns = [tool_call("cool_off"), tool_call("sign"), tool_call("pay", euros=800)]
        return [*turns, " ".join(told)][len(told)]

    tools, policy = [cool_off, sign, pay], ToolAllowlist({"cool_off", "sign"}, Interactive())
    desk = Agent("desk", model_client=ScriptedModel(script), tools=tools, permission=policy)
    client = Client.connect(address, namespace=namespace, session_timeout_ms=10_000)
    worker = Worker(client, [desk, *tools])
    worker.after_startup(lambda ctx: print("ready"))
    asyncio.run(worker.run())
"""

CALLER = """
    import asyncio, sys
    from calfkit import Allow, Client

    async def main(address, namespace, job, given):
        async with Client.connect(address, namespace=namespace, inbox_topic="results") as client:
            if job == "send":
                await client.agent("desk").send("Refund A-1.", correlation_id=given)
            elif job == "complete":
                await client.complete(given, "Signed.")
                await client.complete(given, "Signed twice.")
            else:
                await client.approvals.resolve(given, Allow(), by="ada", args={"euros": 80})
        assert not {"calfkit_worker", "pydantic_ai"} & sys.modules.keys()

    asyncio.run(main(*sys.argv[1:]))
"""


async def test_a_run_pays_the_edited_amount_once(broker, processes):
    namespace, workers = unique("waits"), []

    async def call(*job):
        caller = await processes.start(CALLER, broker.address, namespace, *job, ready=None)
        assert await caller.wait(PATIENCE) == 0, caller.output

    async def serve_until(wait):
        async def is_waiting():
            run = await client.runs.get("refund")
            return run and wait in run.waiting_for

        workers.append(await processes.start(WORKER, broker.address, namespace))
        if len(workers) == 1:
            await call("send", "refund")
        await eventually(is_waiting, PATIENCE)
        workers[-1].kill()

    async with Client.connect(broker.address, namespace=namespace, inbox_topic="results") as client:
        await serve_until("sleep of cool_off")
        await serve_until("outside answer to sign")
        await call("complete", re.search(r"token: (\S+)", workers[-1].output)[1])
        await serve_until("approval of pay")
        [approval] = await pending(client)
        await call("allow", approval.id)
        workers.append(await processes.start(WORKER, broker.address, namespace))
        result = await (await client.attach("refund")).result(timeout=PATIENCE)

    assert result.output == (
        "Rested. Signed. "
        'The person who approved this call changed its arguments to {"euros":80}.\nPaid 80.'
    )
    done = [re.findall("did: (.*)", worker.output) for worker in workers]
    assert done == [["sleep"], ["sign"], [], ["pay 80"]]

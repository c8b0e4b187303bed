"""A worker that either release can run. Each model turn and tool call goes in a ledger.

A run's plan lists the turns of each agent, and a turn lists its calls. A turn or call has a place,
such as `desk.1` or `desk.1.0`. The model gives each call a ticket that it never gives again, and
answers with all that came back, so a turn that was lost or decided twice shows in the answer.
"""

import asyncio
import json
import re
import secrets
import sys
from pathlib import Path

from calfkit import (
    Agent,
    Client,
    Handoff,
    Interactive,
    Messaging,
    ProvisioningConfig,
    ToolAllowlist,
    ToolContext,
    Worker,
    agent_tool,
    consumer,
)
from calfkit.testing import ScriptedModel, tool_call

SETTINGS = json.loads(sys.argv[1])
FOLDER = Path(SETTINGS["folder"])


def named(role):
    return f"{role}_{SETTINGS['suffix']}"


def write_down(**line):
    with (FOLDER / "ledger").open("a") as ledger:
        ledger.write(json.dumps({"release": SETTINGS["release"], **line}) + "\n")


async def work(run, place, **facts):
    write_down(run=run, place=place, **facts)
    while (FOLDER / f"hold.{run}.{place}").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.1)


async def tool(ctx: ToolContext, run: str, place: str, ticket: str) -> str:
    await work(run, place, ticket=ticket, key=ctx.idempotency_key, deps=dict(ctx.deps))
    return f"<{ticket}>"


def call(action, run, place):
    if action == "consult":
        return tool_call("message_agent", name=named("expert"), message=f"#{run}.")
    if action == "handoff":
        return tool_call("handoff_to_agent", name=named("closer"), message="Yours.")
    return tool_call(named(action), run=run, place=place, ticket=secrets.token_hex(4))


def agent(role, **options):
    async def model(request):
        heard = " ".join(str(message.content) for message in request.messages)
        run = re.search(r"#([\w-]+)", heard)[1]
        turns = json.loads((FOLDER / f"plan.{run}").read_text())[role]
        turn = sum(message.role == "assistant" for message in request.messages)
        await work(run, f"{role}.{turn}")
        if turn == len(turns):
            return " ".join([f"#{run}.", *sorted(set(re.findall(r"<\w{8}>", heard)))])
        return [call(action, run, f"{role}.{turn}.{n}") for n, action in enumerate(turns[turn])]

    free = ToolAllowlist({named("quote"), named("charge")}, fallback=Interactive())
    return Agent(
        named(role), model_client=ScriptedModel(model), tools=TOOLS, permission=free, **options
    )


@consumer(subscribe_topics=named("verdicts"), name=named("collect"))
async def collect(ctx):
    write_down(published=ctx.output or ctx.fault.error_type)


TOOLS = [
    agent_tool(tool, name=named("quote"), parallel=True),
    agent_tool(tool, name=named("charge"), repeat_safe=False),
    agent_tool(tool, name=named("refund")),
]
NODES = {
    "tools": [*TOOLS, collect],
    "agents": [
        agent("desk", peers=[Messaging(named("expert")), Handoff(named("closer"))]),
        agent("expert"),
        agent("closer"),
        agent(
            "triage",
            subscribe_topics=named("tickets"),
            publish_topic=named("verdicts"),
            prompt_from=lambda record: record.text(),
        ),
    ],
}


async def serve(parts):
    provisioning = ProvisioningConfig(enabled=True)
    options = SETTINGS["options"]
    async with Client.connect(SETTINGS["address"], provisioning=provisioning, **options) as client:
        worker = Worker(client, [node for part in parts for node in NODES[part]], max_workers=64)
        worker.after_startup(lambda ctx: print("ready"))
        await worker.run()


asyncio.run(serve(sys.argv[2:]))

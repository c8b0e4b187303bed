"""An agent and two tools that write down every call. As a program, it serves some of them.

A prompt is `{"run": name, "turns": [[tool, ...], ...]}`. The model gives each call a ticket that
it never gives again, so a turn that took effect twice shows as two tickets for one place.
"""

import asyncio
import json
import os
import secrets
import signal
import sys
import time
from pathlib import Path

from calfkit import (
    Client,
    ProvisioningConfig,
    StatelessAgent,
    ToolContext,
    Worker,
    agent_tool,
    surface_to_model,
)
from calfkit.testing import ScriptedModel, tool_call


def make_nodes(folder, suffix, seconds=0.0):
    """Return the nodes by role. Files in `folder` hold a call up, or make it kill its process."""

    def note(event, **call):
        with (folder / "ledger").open("a") as ledger:
            line = {"event": event, "pid": os.getpid(), "at": time.time(), **call}
            ledger.write(json.dumps(line) + "\n")

    async def work(role, run, place, ticket, key=None):
        call = {"role": role, "run": run, "place": place, "ticket": ticket, "key": key}
        note("began", **call)
        await asyncio.sleep(seconds)
        while (folder / f"hold.{role}.{run}").exists():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        if (folder / f"poison.{role}.{run}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        note("ended", **call)
        return ticket

    async def tool(ctx: ToolContext, run: str, place: str, ticket: str) -> str:
        return await work(ctx.tool_name.partition("_")[0], run, place, ticket, ctx.idempotency_key)

    async def model(request):
        order = json.loads(next(m.content for m in request.messages if m.role == "user"))
        run, turn = order["run"], sum(m.role == "assistant" for m in request.messages)
        ticket = await work("agent", run, str(turn), secrets.token_hex(4))
        if turn == len(order["turns"]):
            results = [m.content for m in request.messages if m.role == "tool"]
            return json.dumps({"run": run, "results": results})
        return [
            tool_call(f"{role}_{suffix}", run=run, place=f"{turn}.{n}", ticket=f"{ticket}.{n}")
            for n, role in enumerate(order["turns"][turn])
        ]

    quote = agent_tool(tool, name=f"quote_{suffix}", parallel=True)
    charge = agent_tool(tool, name=f"charge_{suffix}", repeat_safe=False)
    agent = StatelessAgent(
        f"agent_{suffix}",
        model_client=ScriptedModel(model),
        tools=[quote, charge],
        on_tool_error=surface_to_model(),
    )
    return {"agent": agent, "quote": quote, "charge": charge}


def connect(settings):
    options = dict(settings["connect"])
    if "provisioning" in options:
        options["provisioning"] = ProvisioningConfig(**options["provisioning"])
    return Client.connect(settings["address"], **options)


def make_worker(settings, roles):
    nodes = make_nodes(Path(settings["folder"]), settings["suffix"], settings["seconds"])
    return Worker(connect(settings), [nodes[role] for role in roles], settings["max_workers"])


if __name__ == "__main__":
    worker = make_worker(json.loads(sys.argv[1]), sys.argv[2:])
    worker.after_startup(lambda ctx: print("ready"))
    print("loaded")
    asyncio.run(worker.run())

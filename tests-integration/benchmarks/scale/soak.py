"""The memory of both workers and a server, through ten minutes of all kinds of runs."""

import asyncio
import time
from itertools import count

from benchmarks.figures import show_columns
from benchmarks.load import keep_busy, megabytes
from benchmarks.served import served
from calfkit_core.ids import new_id

VISITORS = 24
RUNS_OF_A_VISIT = 6
VISIT_SECONDS = 2
MINUTES = (1, 2, 4, 6, 8, 10)


async def visit(mesh, server, number):
    """Half of the conversations are erased, and the rest are left."""
    pace, chat = asyncio.create_task(asyncio.sleep(VISIT_SECONDS)), f"chat-{number}"
    await mesh.run()
    await server.run(id=new_id())
    await server.run(f"rounds=0 flaky=1 note={number}")
    streamed = await server.start("tokens=5")
    assert [event async for event in server.events(streamed)][-1] == "completed"
    for _ in range(2):
        await server.run("rounds=0", conversation=chat)
    if number % 2:
        await server.erase(chat)
    await pace


async def measure(rig):
    url, endpoint = await rig.start_endpoint()
    numbers, visits, columns = count(), 0, {}
    async with rig.mesh(rig.kafka, apart=True) as mesh, served(rig, mesh) as server:
        agent, tool = await mesh.start("agent", url=url), await mesh.start("tool")
        processes = {"The agent's worker": agent, "The tool's": tool, "The server": server}
        began = time.monotonic()
        for minute in rig.size(MINUTES, (0.1, 0.2)):
            left = began + 60 * minute - time.monotonic()
            visits += len(
                await keep_busy(lambda: visit(mesh, server, next(numbers)), VISITORS, left)
            )
            columns[f"{minute} min"] = {
                **{name: f"{megabytes(each.pid):.1f} MB" for name, each in processes.items()},
                "Runs so far": f"{visits * RUNS_OF_A_VISIT:,}",
                "Retries so far": f"{endpoint.output.count('Refused.'):,}",
            }
    show_columns("`soak`", columns)

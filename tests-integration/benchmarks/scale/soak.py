"""The memory of both workers through ten minutes of load."""

from benchmarks.load import keep_busy, megabytes


async def measure(rig):
    found = {"runs": 0, "agent_megabytes": [], "tool_megabytes": []}
    async with rig.mesh(rig.kafka) as mesh:
        agent, tool = await mesh.start("agent", url=rig.url), await mesh.start("tool")
        for _ in range(10):
            found["runs"] += len(await keep_busy(mesh.run, 64, 60))
            found["agent_megabytes"].append(megabytes(agent.pid))
            found["tool_megabytes"].append(megabytes(tool.pid))
    return found

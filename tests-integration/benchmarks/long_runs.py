"""How bytes and CPU grow with the number of tool rounds, each of which returns 2 KB."""

from benchmarks.rig import cpu_seconds
from calfkit_client.client import connection_of
from calfkit_core.formats.topics import NodeTopics

ROUNDS = (40, 400)


async def bytes_written(rig, rounds):
    async with rig.mesh(rig.kafka) as mesh:
        await mesh.start("agent", url=rig.url)
        await mesh.start("tool")
        await mesh.run(f"rounds={rounds} size=2048")
        for worker in mesh.workers:
            await worker.stop()
        topics = [connection_of(mesh.client).inbox.topic, f"tool.{mesh.name}.output"]
        for own in NodeTopics.of("agent", mesh.name), NodeTopics.of("tool", mesh.name):
            topics += own.input, own.returns, own.journal
        records = [record for topic in topics for record in await mesh.records(topic)]
    return sum(len(record.key) + len(record.value or b"") for record in records)


async def cpu_ms_per_round(rig):
    costs = {}
    async with rig.mesh(rig.kafka) as mesh:
        pids = [(await mesh.start(role)).pid for role in ("agent", "tool")]
        await mesh.run("rounds=200")
        for rounds in ROUNDS:
            before = cpu_seconds(*pids)
            for _ in range(1200 // rounds):
                await mesh.run(f"rounds={rounds} size=2048")
            costs[rounds] = 1000 * (cpu_seconds(*pids) - before) / 1200
    return costs


async def measure(rig):
    found = {
        "kilobytes": {rounds: await bytes_written(rig, rounds) / 1000 for rounds in ROUNDS},
        "cpu_ms_per_round": await cpu_ms_per_round(rig),
    }
    for figures in found.values():
        figures["growth"] = figures[ROUNDS[1]] / figures[ROUNDS[0]]
    return found

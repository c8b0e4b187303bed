"""How bytes and CPU grow with the number of tool rounds, each of which returns 2 KB."""

from benchmarks.figures import show
from benchmarks.load import cpu_seconds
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
    costs, total = {}, rig.size(1200, 400)
    async with rig.mesh(rig.kafka) as mesh:
        pids = [(await mesh.start(role)).pid for role in ("agent", "tool")]
        await mesh.run("rounds=200")
        for rounds in ROUNDS:
            before = cpu_seconds(*pids)
            for _ in range(total // rounds):
                await mesh.run(f"rounds={rounds} size=2048")
            costs[rounds] = 1000 * (cpu_seconds(*pids) - before) / total
    return costs


async def measure(rig):
    written = {f"{n} rounds": f"{await bytes_written(rig, n) / 1000:,.0f} KB" for n in ROUNDS}
    cpu = {f"{n} rounds": f"{ms:.1f} ms" for n, ms in (await cpu_ms_per_round(rig)).items()}
    rows = {"Keys and values written to the run's topics": written, "Worker CPU per round": cpu}
    show("`long_runs`", rows)

"""What the server adds to a run. The ways take turns, with the same workers."""

import statistics

from benchmarks.figures import percentiles, show, spread
from benchmarks.load import cpu_seconds, keep_busy
from benchmarks.served import served
from calfkit_core.ids import new_id

ROUNDS = 7
DIRECT = "`Client`, with no server"


async def measure(rig):
    await rig.warm_kafka()
    async with rig.mesh(rig.kafka) as mesh, served(rig, mesh) as server:
        await mesh.start("agent", url=rig.url)
        await mesh.start("tool")
        ways = {
            DIRECT: mesh.run,
            "A POST that waits": server.run,
            "The same, with an id of the caller's": lambda: server.run(id=new_id()),
        }
        for run in ways.values():
            await run()
            await keep_busy(run, 1, 1)
        rounds, cpu = {name: [] for name in ways}, dict.fromkeys(ways, 0)
        for _ in range(rig.size(ROUNDS, 3)):
            for name, run in ways.items():
                before = cpu_seconds(server.pid)
                rounds[name].append(await keep_busy(run, 1, 1))
                cpu[name] += cpu_seconds(server.pid) - before
    rows = {}
    for name, each in rounds.items():
        took = [seconds for one in each for seconds in one]
        rows[name] = percentiles(took)
        if name != DIRECT:
            rows[name]["Times the first median"] = spread(
                statistics.median(own) / statistics.median(direct)
                for own, direct in zip(each, rounds[DIRECT], strict=True)
            )
            rows[name]["Server CPU per run"] = f"{1000 * cpu[name] / len(took):.1f} ms"
    show("`server`", rows)

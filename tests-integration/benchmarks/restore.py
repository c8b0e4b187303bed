"""What parked runs and finished runs cost a worker that starts."""

import asyncio
import statistics

from benchmarks.rig import megabytes, repeat
from calfkit import Allow
from harness import eventually

PARKED = 10_000
FINISHED = (4_000, 40_000)
EAGER_COMPACTION = {
    "segment.ms": "1000",
    "min.compaction.lag.ms": "0",
    "delete.retention.ms": "1000",
    "min.cleanable.dirty.ratio": "0",
}


def seconds_to_start(worker):
    return float(worker.output.partition(" s until ready")[0].split()[-1])


async def parked(rig):
    async with rig.mesh(rig.kafka) as mesh:

        async def all_parked():
            await asyncio.sleep(1)
            return len(await mesh.client.approvals.list()) == PARKED

        worker = await mesh.start("agent", url=rig.url, parks=True)
        first = await mesh.agent.start("rounds=1")
        await repeat(lambda: mesh.agent.send("rounds=1"), PARKED - 1, 64)
        await eventually(all_parked, 600)
        found = {"megabytes": megabytes(worker.pid)}
        await worker.stop()
        worker = await mesh.start("agent", url=rig.url, parks=True)
        found |= {"restore_s": seconds_to_start(worker), "megabytes_after": megabytes(worker.pid)}

        await mesh.start("tool")
        for approval in await mesh.client.approvals.list():
            if approval.correlation_id == first.correlation_id:
                await mesh.client.approvals.resolve(approval.id, Allow())
        assert (await first.result(timeout=60)).output == "Done."
    return found


async def finished(rig, count):
    async with rig.mesh(rig.kafka) as mesh:

        async def restart():
            await mesh.workers[-1].stop()
            return seconds_to_start(await mesh.start("agent"))

        async def records():
            return len(await mesh.records(f"calf.journal.{mesh.name}"))

        await mesh.start("agent", provisioning={"topic_configs": EAGER_COMPACTION})
        await repeat(lambda: mesh.run("rounds=0"), count, 256)
        earlier, now = 2 * (left := await records()), left
        while now < 0.95 * earlier or now > 1.1 * count:
            await restart()  # Its claims close the open segments, which are never compacted.
            await asyncio.sleep(5)
            earlier, now = now, await records()
        return {"records": now, "restore_s": statistics.median([await restart() for _ in "12345"])}


async def measure(rig):
    after = {count: await finished(rig, count) for count in FINISHED}
    after["growth"] = after[FINISHED[1]]["restore_s"] / after[FINISHED[0]]["restore_s"]
    return {"finished": after, "parked": await parked(rig)}

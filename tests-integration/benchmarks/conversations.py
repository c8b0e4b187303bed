"""What a late turn writes, and what idle conversations cost a worker."""

import asyncio
from itertools import count

from benchmarks.restore import EAGER_COMPACTION, seconds_to_start
from benchmarks.rig import megabytes, repeat
from calfkit_client.client import connection_of

TURNS = (10, 1000)
IDLE = 100_000
NO_COMPACTION = {"segment.ms": "86400000", "max.compaction.lag.ms": "86400000"}
PROMPT = "rounds=0 note=" + "x" * 200


async def bytes_of_turns(rig):
    async with rig.mesh(rig.kafka) as mesh:

        async def written():
            await asyncio.sleep(3)  # Until the tombstones are written too.
            transport = connection_of(mesh.client).transport
            shared = mesh.client.inbox_topic, "calf.runs"
            topics = [t for t in await transport.topics() if mesh.name in t or t.startswith(shared)]
            records = [record for topic in topics for record in await mesh.records(topic)]
            return sum(len(record.key or b"") + len(record.value or b"") for record in records)

        await mesh.start("agent", provisioning={"topic_configs": NO_COMPACTION})
        chat, found = mesh.agent.conversation("customer"), {}
        for turn in range(1, TURNS[1] + 1):
            before = await written() if turn in TURNS else None
            await chat.execute(PROMPT, timeout=600)
            if before:
                found[turn] = await written() - before
        assert len(await chat.history()) == 2 * TURNS[1]
    return found | {"growth": found[TURNS[1]] / found[TURNS[0]]}


async def idle(rig):
    async with rig.mesh(rig.kafka) as mesh:
        numbers = count()

        def begin():
            return mesh.agent.conversation(f"customer-{next(numbers)}").execute(PROMPT, timeout=600)

        async def restart():
            await mesh.workers[-1].stop()
            return await mesh.start("agent")

        worker = await mesh.start("agent", provisioning={"topic_configs": EAGER_COMPACTION})
        await begin()
        empty = megabytes(worker.pid)
        await repeat(begin, IDLE - 1, 256)
        found = {"added_megabytes": megabytes(worker.pid) - empty}
        await restart()  # Its claims close the open segments, which are never compacted.
        await asyncio.sleep(20)
        worker = await restart()
        assert len(await mesh.agent.conversation("customer-0").history()) == 2
        return found | {
            "restore_s": seconds_to_start(worker),
            "added_megabytes_after": megabytes(worker.pid) - empty,
        }


async def measure(rig):
    return {"bytes_of_turn": await bytes_of_turns(rig), "idle": await idle(rig)}

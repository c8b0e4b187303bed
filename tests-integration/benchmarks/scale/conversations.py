"""What a late turn of a conversation writes."""

import asyncio

from benchmarks.figures import show
from calfkit_client.client import connection_of

NO_COMPACTION = {"segment.ms": "86400000", "max.compaction.lag.ms": "86400000"}
PROMPT = "rounds=0 note=" + "x" * 200


async def measure(rig):
    turns = 10, rig.size(1000, 20)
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
        for turn in range(1, turns[1] + 1):
            before = await written() if turn in turns else None
            await chat.execute(PROMPT, timeout=600)
            if before:
                found[f"Turn {turn:,}"] = f"{await written() - before:,} bytes"
        assert len(await chat.history()) == 2 * turns[1]
    show("`conversations`", {"Keys and values written to all topics": found})

"""What a late turn writes, and what idle conversations cost a worker."""

import asyncio
from collections import defaultdict
from contextlib import closing

from benchmarks.restore import seconds_to_start
from benchmarks.rig import cpu_seconds, megabytes
from calfkit import FanoutConfig
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import TopicPartition, partition_of
from calfkit_client.client import connection_of
from calfkit_core.ids import derive_id, new_id
from calfkit_core.scratch import open_scratch
from calfkit_worker.engine.entries import Turn
from calfkit_worker.store.fenced_log import FencedLog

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


async def multiply(mesh, value):
    """Write copies of one real turn into the journal, each as a conversation of its own."""
    transport, turn = connection_of(mesh.client).transport, Turn.model_validate_json(value)
    topic = f"calf.journal.{mesh.name}"
    size = (await transport.describe([topic]))[topic].partitions
    placed = defaultdict(list)
    for name in (f"idle-{number}" for number in range(IDLE)):
        placed[partition_of(name.encode(), size)].append(name)
    for number, names in placed.items():
        log = FencedLog(transport, TopicPartition(topic, number), FanoutConfig(), BrokerRetry())
        with closing(open_scratch()) as scratch:
            list(await log.claim(mesh.name, scratch))
        for count, name in enumerate(names):
            ids = {"conversation": name, "frame_id": derive_id(name), "run": new_id()}
            log.add(turn.model_copy(update=ids).encode())
            if count % 1000 == 0:
                await log.append()
        await log.append()


async def idle(rig):
    async with rig.mesh(rig.kafka) as mesh:
        worker = await mesh.start("agent")
        await mesh.agent.conversation("first").execute(PROMPT, timeout=600)
        empty, found = megabytes(worker.pid), {"empty_restore_s": seconds_to_start(worker)}
        await worker.stop()
        values = (record.value or b"" for record in await mesh.records(f"calf.journal.{mesh.name}"))
        await multiply(mesh, next(value for value in values if b'"kind":"turn"' in value))

        worker = await mesh.start("agent")
        found |= {"restore_s": seconds_to_start(worker), "restore_cpu_s": cpu_seconds(worker.pid)}
        for number in range(0, IDLE, IDLE // 100):
            chat = mesh.agent.conversation(f"idle-{number}")
            await chat.execute(PROMPT, timeout=600)
            assert len(await chat.history()) == 4
        return found | {"added_megabytes": megabytes(worker.pid) - empty}


async def measure(rig):
    return {"bytes_of_turn": await bytes_of_turns(rig), "idle": await idle(rig)}

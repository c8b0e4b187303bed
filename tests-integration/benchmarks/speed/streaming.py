"""The time from the model's writing a token to the caller's reading it, against one bare hop."""

import time

from aiokafka import AIOKafkaConsumer, TopicPartition

from benchmarks.figures import percentiles, show
from benchmarks.load import keep_busy
from calfkit_client.client import connection_of
from harness import unique

GAP = 0.02


async def bare_hop(rig, mesh, count=300):
    topic = unique("hop")
    await connection_of(mesh.client).topics.require([topic])
    async with AIOKafkaConsumer(
        bootstrap_servers=rig.kafka.address, auto_offset_reset="earliest"
    ) as consumer:
        consumer.assign([TopicPartition(topic, 0)])
        rig.spawn("sender", rig.kafka.address, topic, count, GAP)
        sent = (float((await consumer.getone()).value) for _ in range(count))
        return [time.monotonic() - at async for at in sent][count // 3 :]


async def measure(rig):
    first, later = [], []
    await rig.warm_kafka()
    async with rig.mesh(rig.kafka) as mesh:
        await mesh.start("agent", url=rig.url)
        await keep_busy(lambda: mesh.run("rounds=0"), 16, 2)
        for number in range(rig.size(60, 13)):
            handle = await mesh.agent.start(f"tokens=10 gap={GAP}", progress=True)
            took = [
                time.monotonic() - float(token)
                async for text in handle.text()
                for token in text.split()
            ]
            if number >= 10:
                first += took[:1]
                later += took[1:]
        hop = await bare_hop(rig, mesh)
    rows = {
        "One bare hop, from an aiokafka producer to a consumer": hop,
        "A turn's first token": first,
        "Later tokens": later,
    }
    show("`streaming`", {name: percentiles(took) for name, took in rows.items()})

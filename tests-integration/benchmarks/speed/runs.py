"""Latency, throughput and CPU of one run: a model turn, a tool call and a second turn."""

from functools import partial

from benchmarks.speed import rivals
from benchmarks.speed.rounds import alternate, calfkit, in_process, show_rounds

ROUNDS = 5
OURS = "Calfkit on Apache Kafka"


async def measure(rig):
    starters = {
        "Floor: two bare model requests": partial(in_process, "floor"),
        "pydantic-ai in process, not durable": partial(in_process, "agent"),
        OURS: partial(calfkit, rig.kafka),
        "pydantic-ai on DBOS": rivals.dbos,
        "pydantic-ai on Restate": rivals.restate,
    }
    found = await alternate(rig, starters, ROUNDS)
    show_rounds("`runs`", found, OURS)
    if rig.plot:
        from benchmarks.speed.plot import draw

        draw(found, rig.plot)

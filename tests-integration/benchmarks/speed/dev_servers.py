"""The same run on two servers that are meant for development: Tansu, and Temporal's."""

from functools import partial

from benchmarks.speed import rivals
from benchmarks.speed.rounds import alternate, calfkit, show_rounds
from benchmarks.speed.runs import OURS

ROUNDS = 3


async def measure(rig):
    starters = {
        OURS: partial(calfkit, rig.kafka),
        "Calfkit on the bundled Tansu": partial(calfkit, rig.tansu),
        "pydantic-ai on Temporal's dev server": rivals.temporal,
    }
    show_rounds("`dev_servers`", await alternate(rig, starters, ROUNDS), OURS)

"""The time to import the client, against what it cannot do without."""

import os
import statistics
import subprocess
import sys

from benchmarks.figures import show

STATEMENTS = (
    "from calfkit import Client",
    # pydantic loads next to nothing until one of its names is used.
    "import aiokafka; from pydantic import BaseModel",
)


def milliseconds(statement, cache):
    program = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}
    return 1000 * float(subprocess.check_output([sys.executable, "-c", program], env=env))


async def measure(rig):
    rounds = [
        {text: milliseconds(text, rig.folder / "bytecode") for text in STATEMENTS}
        for _ in range(rig.size(21, 3))
    ]
    medians = {text: statistics.median(each[text] for each in rounds) for text in STATEMENTS}
    show("`imports`", {f"`{text}`": f"{ms:.0f} ms" for text, ms in medians.items()})

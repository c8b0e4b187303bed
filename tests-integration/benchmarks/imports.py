"""The time to import the client, against what it cannot do without."""

import os
import statistics
import subprocess
import sys

STATEMENTS = {
    "client_ms": "from calfkit import Client",
    "modules_ms": "import aiokafka, pydantic",
    # pydantic loads next to nothing until one of its names is used.
    "base_model_ms": "import aiokafka; from pydantic import BaseModel",
}


def milliseconds(statement, cache):
    program = f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}
    return 1000 * float(subprocess.check_output([sys.executable, "-c", program], env=env))


async def measure(rig):
    rounds = [
        {name: milliseconds(text, rig.folder / "bytecode") for name, text in STATEMENTS.items()}
        for _ in range(21)
    ]
    found = {name: statistics.median(each[name] for each in rounds) for name in STATEMENTS}
    return found | {
        "over_modules": found["client_ms"] / found["modules_ms"],
        "over_base_model": found["client_ms"] / found["base_model_ms"],
    }

"""Runs the benchmarks that are named, or all of them, and prints their figures."""

import argparse
import asyncio
import os
import tempfile
import time
from importlib import import_module
from pathlib import Path

from benchmarks.rig import Rig
from harness.isolation import clean_environment

PARTS = {
    "runs": "speed",
    "dev_servers": "speed",
    "streaming": "speed",
    "long_runs": "speed",
    "in_flight": "speed",
    "replicas": "speed",
    "server": "speed",
    "ordering": "speed",
    "parked": "scale",
    "idle": "scale",
    "conversations": "scale",
    "run_index": "scale",
    "operating": "scale",
    "streams": "scale",
    "console": "scale",
    "soak": "scale",
    "imports": "starting",
    "dev_loop": "starting",
}
"""The folder that holds each."""


async def main(parts, rig):
    async with rig:
        for part in parts:
            began = time.monotonic()
            await import_module(f"benchmarks.{PARTS[part]}.{part}").measure(rig)
            print(f"`{part}` took {time.monotonic() - began:.0f} s.\n", flush=True)


parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
parser.add_argument("--plot", action="store_true", help="redraw docs/performance.svg")
parser.add_argument("--small", action="store_true", help="only try them out, briefly")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"There is no {min(unknown)!r}. Choose among {', '.join(PARTS)}.")
with tempfile.TemporaryDirectory(prefix="calfkit-bench-") as home:
    environment = clean_environment(home)
    os.environ.clear()
    os.environ.update(environment)
    svg = arguments.plot and Path(__file__).parents[2] / "docs/performance.svg"
    asyncio.run(main(arguments.parts or PARTS, Rig(Path(home), is_small=arguments.small, plot=svg)))

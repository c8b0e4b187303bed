"""Runs the benchmarks that are named, or all of them, and prints their figures."""

import argparse
import asyncio
import os
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.rig import Rig
from harness.isolation import clean_environment

PARTS = [
    "runs",
    "streaming",
    "long_runs",
    "scaling",
    "ordering",
    "restore",
    "sleeping",
    "conversations",
    "run_index",
    "imports",
    "dev_loop",
    "soak",
]


def show(name, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            show(f"{name}.{key}", inner)
    else:
        numbers = value if isinstance(value, list) else [value]
        print(f"{name:50}", *(round(number, 3) for number in numbers), flush=True)


async def main(parts, plot, folder):
    async with Rig(folder) as rig:
        for part in parts:
            found = await import_module(f"benchmarks.{part}").measure(rig)
            show(part, found)
            if part == "runs" and plot:
                import_module("benchmarks.plot").draw(found, plot)


parser = argparse.ArgumentParser(prog="nox -s bench --", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
parser.add_argument("--plot", action="store_true", help="redraw docs/performance.svg")
arguments = parser.parse_args()
if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"There is no {min(unknown)!r}. Choose among {', '.join(PARTS)}.")
with tempfile.TemporaryDirectory(prefix="calfkit-bench-") as home:
    environment = clean_environment(home)
    os.environ.clear()
    os.environ.update(environment)
    svg = Path(__file__).parents[2] / "docs/performance.svg"
    asyncio.run(main(arguments.parts or PARTS, arguments.plot and svg, Path(home)))

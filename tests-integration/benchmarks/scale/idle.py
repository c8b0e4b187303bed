"""What runs that wait cost a worker that has nothing else to do."""

import asyncio
import time

from benchmarks.figures import show_columns
from benchmarks.load import cpu_seconds, peak_megabytes
from benchmarks.scale.parked import COUNT, KINDS
from calfkit_worker.services.control import SWEEP_INTERVAL
from calfkit_worker.waits.lost_calls import CHECK_INTERVAL


async def measure(rig):
    count, columns = rig.size(COUNT, 1000), {}
    for name, filled in KINDS.items():
        async with rig.mesh(rig.kafka, apart=True) as mesh, filled(mesh, count) as settings:
            worker = await mesh.start(**settings)
            # The first check after a restore reads every frame.
            await asyncio.sleep(rig.size(2 * CHECK_INTERVAL, 0))
            began, used = time.monotonic(), cpu_seconds(worker.pid)
            await asyncio.sleep(rig.size(SWEEP_INTERVAL, 1))
            cores = (cpu_seconds(worker.pid) - used) / (time.monotonic() - began)
            columns[name] = {
                "Share of a core": f"{cores:.1%}",
                "Peak memory": f"{peak_megabytes(worker.pid):.0f} MB",
            }
    show_columns(f"`idle`: {count:,}", columns)

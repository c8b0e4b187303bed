"""What an operator's routes cost with a large index, and how long they hold up other requests."""

import asyncio
import statistics
import time

from benchmarks.figures import show
from benchmarks.scale.run_index import FAILED, fill, sample_rows
from benchmarks.served import served

TRIES = 5


async def timed(server, path, **query):
    """Give the reply, its seconds, and the longest that a trivial request took meanwhile."""
    began, ends, longest = time.monotonic(), [], 0
    asking = asyncio.create_task(server.read(path, **query))
    asking.add_done_callback(lambda _: ends.append(time.monotonic()))
    while not ends:
        asked = time.monotonic()
        await server.read("me")
        longest = max(longest, time.monotonic() - asked)
        await asyncio.wait([asking], timeout=0.02)
    return asking.result(), ends[0] - began, longest


def row(tries):
    _, seconds, stalls = zip(*tries, strict=True)
    return {
        "Median": f"{1000 * statistics.median(seconds):.0f} ms",
        "Slowest": f"{1000 * max(seconds):.0f} ms",
        "Longest wait of another request": f"{1000 * max(stalls):.0f} ms",
    }


async def every_page(server, size):
    pages, ids, query = [], set(), {"limit": 500}
    while query.get("cursor", True):
        page, *times = await timed(server, "runs", **query)
        pages.append((None, *times))
        ids.update(run["id"] for run in page["runs"])
        query["cursor"] = page["next"]
    assert len(ids) == size
    return pages


async def measure(rig):
    size = rig.size(100_000, 1000)
    async with rig.mesh(rig.kafka) as mesh:
        sample = await sample_rows(mesh)
    async with rig.mesh(rig.kafka, apart=True) as mesh:
        await fill(mesh.client, sample, size)
        async with served(rig, mesh) as server:
            first = await timed(server, "stats")
            assert (first[0]["total"]["runs"], first[0]["total"]["failed"]) == (size, FAILED)
            rows = {"The first `/api/stats`, which reads the index": row([first])}
            for name, path, query in [
                ("A later `/api/stats`", "stats", {}),
                ("The newest 50 runs", "runs", {}),
                ("The failed runs", "runs", {"status": "failed"}),
                ("The runs of a login that has none", "runs", {"mine": "true"}),
                ("`/api/resumable`", "resumable", {}),
                ("`/api/mesh`", "mesh", {}),
            ]:
                rows[name] = row([await timed(server, path, **query) for _ in range(TRIES)])
            rows["Each page of 500, to the last"] = row(await every_page(server, size))
    show(f"`operating`: {size:,} runs", rows)

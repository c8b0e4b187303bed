"""Ways to keep a contender busy, and to weigh its processes."""

import asyncio
import re
import time
from pathlib import Path

import psutil


async def keep_busy(run, in_flight, seconds):
    """Keep this many runs going for this long, and return how long each took."""
    end, took = time.monotonic() + seconds, []

    async def one_after_another():
        while (began := time.monotonic()) < end:
            await run()
            took.append(time.monotonic() - began)

    await asyncio.gather(*(one_after_another() for _ in range(in_flight)))
    return took


async def repeat(run, count, in_flight):
    left = iter(range(count))

    async def one_after_another():
        for _ in left:
            await run()

    await asyncio.gather(*(one_after_another() for _ in range(in_flight)))


def cpu_seconds(*pids):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def megabytes(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def peak_megabytes(pid):
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6
    )

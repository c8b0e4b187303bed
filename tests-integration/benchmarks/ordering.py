"""A backlog on 100 keys, in key order and not. The two take turns, so both meet the same noise."""

import statistics
import time

from benchmarks.rig import cpu_seconds
from harness.order_book import OrderBook
from harness.waiting import eventually

RECORDS, KEYS, ROUNDS = 3000, 100, 3
MODELS = {"slow_model": 0.1, "instant_model": 0}


async def one_backlog(rig, seconds, ordered):
    """Return the records for each second, and the worker's milliseconds of CPU for each."""
    book = OrderBook(rig.kafka.address)
    await book.make_topics()
    worker = rig.spawn("labeller", book.settings(seconds=seconds, ordered=ordered))
    await worker.wait_for("ready", timeout=120)
    async with book.watching():
        began, used = time.monotonic(), cpu_seconds(worker.pid)
        await book.write(RECORDS, KEYS)
        await eventually(lambda: len(book.first_seen) == RECORDS, timeout=600)
    used = cpu_seconds(worker.pid) - used
    worker.kill()
    return RECORDS / (max(book.first_seen.values()) - began), 1000 * used / RECORDS


async def measure(rig):
    await one_backlog(rig, 0, ordered=False)  # Warms the broker up.
    found = {}
    for model, seconds in MODELS.items():
        runs = {True: [], False: []}
        for _ in range(ROUNDS):
            for ordered, results in runs.items():
                results.append(await one_backlog(rig, seconds, ordered))
        rates, cpu = ({o: [run[i] for run in runs[o]] for o in runs} for i in (0, 1))
        found[model] = {
            "records_per_s": {"ordered": rates[True], "unordered": rates[False]},
            "cpu_ms": {"ordered": cpu[True], "unordered": cpu[False]},
            "ratio": statistics.median(rates[True]) / statistics.median(rates[False]),
        }
    return found

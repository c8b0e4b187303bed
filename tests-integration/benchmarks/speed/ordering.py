"""A backlog on 100 keys, in key order and not. The two take turns, so both meet the same noise."""

import statistics
import time

from benchmarks.figures import show, spread
from harness.nodes.order_book import OrderBook
from harness.waiting import eventually

RECORDS, KEYS, ROUNDS = 1000, 100, 3
MODELS = {"A model of 0.1 s": 0.1, "An instant model": 0}


async def one_backlog(rig, seconds, ordered):
    """Return the records for each second."""
    book = OrderBook(rig.kafka.address)
    await book.make_topics()
    worker = rig.spawn("labeller", book.settings(seconds=seconds, ordered=ordered))
    await worker.wait_for("ready", timeout=120)
    async with book.watching():
        began, count = time.monotonic(), rig.size(RECORDS, 200)
        await book.write(count, KEYS)
        await eventually(lambda: len(book.first_seen) == count, timeout=600)
    worker.kill()
    return count / (max(book.first_seen.values()) - began)


async def measure(rig):
    await rig.warm_kafka()
    rows = {}
    for model, seconds in MODELS.items():
        pairs = [
            [await one_backlog(rig, seconds, ordered) for ordered in (True, False)]
            for _ in range(rig.size(ROUNDS, 1))
        ]
        ordered, unordered = (f"{statistics.median(r):.0f}" for r in zip(*pairs, strict=True))
        ratio = spread(one / other for one, other in pairs)
        rows[model] = {"In order": ordered, "Unordered": unordered, "Ratio": ratio}
    show("`ordering`: records/s", rows)

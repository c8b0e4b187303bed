"""A backlog of keyed records, three replicas and two SIGKILLs, as Kafka's Java client sees it."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from harness import eventually
from harness.brokers.jars import kafka_classpath
from harness.nodes.order_book import OrderBook

RECORDS, KEYS = 10_000, 100
TESTS = Path(__file__).parents[1]


async def read_with_java(processes, book):
    program = TESTS / "harness" / "brokers" / "ReadTopic.java"
    reader = processes.spawn("java", "-cp", kafka_classpath(), program, book.address, book.labels)
    assert await reader.wait(180) == 0, reader.output
    lines = [line.split("\t") for line in reader.output.splitlines()]
    return [fields[1:] for fields in lines if fields[0] == "record"]


@pytest.mark.timeout(900)
async def test_every_record_comes_out_in_key_order(kafka_broker, processes):
    book = OrderBook(kafka_broker.address)
    await book.make_topics()

    def replica():
        command = sys.executable, "-m", "benchmarks.programs.labeller", book.settings(seconds=0.2)
        return processes.spawn(*command, cwd=TESTS)

    replicas = [replica() for _ in range(3)]
    for each in replicas:
        await each.wait_for("ready", timeout=180)
    async with book.watching():
        await book.write(RECORDS, KEYS)
        for doomed, after in zip(replicas, (RECORDS // 4, RECORDS // 2), strict=False):
            await eventually(lambda after=after: len(book.first_seen) >= after, timeout=300)
            doomed.kill()
            replica()
        await eventually(lambda: len(book.first_seen) == RECORDS, timeout=400)

    records = await read_with_java(processes, book)
    by_key, by_id = defaultdict(list), defaultdict(set)
    for key, output_id, value in records:
        by_key[key].append(json.loads(value)["n"])
        by_id[output_id].add(value)
    print(f"{len(records) - RECORDS} of {len(records)} records were repeats.")
    assert {key: list(dict.fromkeys(found)) for key, found in by_key.items()} == book.written
    assert all(found == sorted(found) for found in by_key.values())
    assert (len(by_id), {len(values) for values in by_id.values()}) == (RECORDS, {1})

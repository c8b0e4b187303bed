"""Photos of 10 MB and results of 60 MB, on Apache Kafka with its stock limit of 1 MB."""

import asyncio
import random
import re
import statistics
import time
from hashlib import sha256
from pathlib import Path

import pytest

from calfkit import Client, Worker
from calfkit.models import FilePart
from calfkit_client.client import connection_of
from harness.authoring import node
from harness.brokers.other_systems import refuse_settings
from harness.kafka import KafkaBroker
from harness.provider import Provider, call
from outages.large_worker import STOCK_LIMIT, connect, export_of

WORKER = Path(__file__).with_name("large_worker.py")
MEMORY_CAP = 3 * 2**30
"""As docs/files.md states it."""


@pytest.fixture
def stock(tmp_path):
    with KafkaBroker(tmp_path, {"message.max.bytes": STOCK_LIMIT}) as broker:
        yield broker


@pytest.fixture
def provider():
    def answer(request):
        files, seed, is_first = request.files, request.messages[0].text, not request.results
        provider.requests.clear()
        if not files:
            return "Small."
        seed = int(re.match(r"\d+", seed)[0])
        assert [sha256(data).digest() for _, data in files] == [sha256(photo_of(seed)).digest()]
        return call("export", seed=seed) if is_first else "Here it is."

    with Provider(answer) as provider:
        yield provider


@pytest.fixture
def serve(processes, stock, provider):
    env = {"PYTHONPATH": str(WORKER.parents[1])}
    return lambda *args: processes.start(
        WORKER, stock.address, provider.url, *args, env=env, timeout=180
    )


def photo_of(seed):
    return b"\x89PNG" + random.Random(-seed).randbytes(10_000_000)


async def run_large(client, seed):
    prompt = [str(seed), FilePart("image/png", data=photo_of(seed))]
    result = await client.agent("desk", output_type=object).execute(prompt, timeout=600)
    assert sha256(result.output_parts[0].data).digest() == sha256(export_of(seed)).digest()


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


async def test_run_survives_a_kill_between_two_pieces_of_each_result(stock, serve):
    worker = await serve("desk.private.return")
    async with connect(stock.address) as client:
        run = asyncio.create_task(run_large(client, 1))
        assert await worker.wait(180) == -9
        assert await (await serve("calf.inbox.")).wait(180) == -9
        assert not run.done()
        await serve()
        await run


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="It reads Linux's /proc.")
@pytest.mark.parametrize("count", [1, 10])
async def test_runs_at_once_stay_under_the_cap_while_small_ones_go_on(stock, serve, count):
    worker, waits = await serve(), []
    async with connect(stock.address) as client, connect(stock.address) as other:
        await other.agent("desk").execute("Hi.", timeout=120)
        idle, began = peak_memory(worker), time.monotonic()
        large = asyncio.gather(*(run_large(client, seed + 1) for seed in range(count)))
        while not large.done():
            asked = time.monotonic()
            assert (await other.agent("desk").execute("Hi.", timeout=120)).output == "Small."
            waits.append(time.monotonic() - asked)
        await large
    print(
        f"{count} in {time.monotonic() - began:.0f} s, from {idle / 2**20:.0f} MiB to "
        f"{peak_memory(worker) / 2**20:.0f} MiB. {len(waits)} small runs: median "
        f"{statistics.median(waits):.2f} s, longest {max(waits):.2f} s."
    )
    assert peak_memory(worker) < MEMORY_CAP
    assert len(waits) > count


async def test_cluster_that_refuses_a_larger_limit_for_a_topic_carries_any_size(stock, monkeypatch):
    refuse_settings(monkeypatch, {"max.message.bytes"})
    echo = node("echo", lambda ctx: ctx.deps["text"])
    async with (
        Client.connect(stock.address, enable_idempotence=True) as client,
        Worker(client, [echo]),
    ):
        for size in 400_000, STOCK_LIMIT - 300, 2_000_000, 6_000_000, 10:
            text = random.Random(size).randbytes(size // 2).hex()
            result = await client.agent("echo").execute("Go.", deps={"text": text}, timeout=120)
            assert result.output == text
        configs = await connection_of(client).transport.configs("calf.journal.echo")
    assert int(configs["max.message.bytes"]) == STOCK_LIMIT

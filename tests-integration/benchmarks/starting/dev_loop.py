"""How soon `ck dev` serves seven nodes and then an edit, and what its mesh costs when idle."""

import asyncio
import statistics
import time
from contextlib import asynccontextmanager

import psutil
from aiokafka import AIOKafkaProducer

from benchmarks.figures import show
from benchmarks.load import cpu_seconds
from calfkit import Client
from harness import eventually
from harness.ck import Shell
from harness.names import free_port, unique

ROUNDS = 3
SETTLE_SECONDS = 10  # Readers slow down after 3 s, and the next worker takes some to import.
IDLE_SECONDS = 10
BATCHES = 30_000

APP = """
from calfkit import OpenAIModelClient, StatelessAgent, agent_tool, consumer

model = OpenAIModelClient("gpt-4.1", base_url="{url}", api_key="unused")
tools = [agent_tool(lambda order: order, name=name) for name in ("find", "refund", "notify")]
triage = StatelessAgent(
    "triage",
    model_client=model,
    subscribe_topics="tickets",
    prompt_from=lambda record: record.text(),
    publish_topic="results",
    before_node=lambda ctx: "{answer}",
)
peers = [StatelessAgent(name, model_client=model, tools=tools) for name in ("billing", "refunds")]
audit = consumer(name="audit", subscribe_topics="results")(lambda ctx: print("Audited."))
nodes = [triage, *peers, *tools, audit]
"""


@asynccontextmanager
async def dev_shell(rig):
    shell = Shell(rig.folder / unique("dev"), f"127.0.0.1:{free_port()}")
    shell.write("app.py", APP.format(url=rig.url, answer="first"))
    try:
        yield shell
    finally:
        await shell.ck("dev", "down")


async def timed(awaitable):
    began = time.monotonic()
    await awaitable
    return time.monotonic() - began


async def answers(client, expected):
    return (await client.agent("triage").execute("Hello", timeout=60)).output == expected


async def idle_cores(shell):
    """The broker, the worker and the process that watches for edits, together."""
    status = shell.json("dev", "status")
    [watcher] = (psutil.Process(worker["pid"]) for worker in status["workers"])
    pids = [status["broker"]["pid"], watcher.pid, *(child.pid for child in watcher.children())]
    await asyncio.sleep(SETTLE_SECONDS)
    before = cpu_seconds(*pids)
    elapsed = await timed(asyncio.sleep(IDLE_SECONDS))
    return (cpu_seconds(*pids) - before) / elapsed


async def one_round(rig, *, idles):
    async with dev_shell(rig) as shell:
        found = {"online_s": await timed(shell.ck("dev", "run", "-d", "app:nodes"))}
        async with Client.connect(shell.address) as client:
            await eventually(lambda: answers(client, "first"))
            await asyncio.sleep(SETTLE_SECONDS)  # The time that it takes to make an edit.
            shell.write("app.py", APP.format(url=rig.url, answer="second"))
            found["edit_s"] = await timed(eventually(lambda: answers(client, "second"), 60))
            shell.write("app.py", APP.format(url=rig.url, answer="third"))
            found["hasty_edit_s"] = await timed(eventually(lambda: answers(client, "third"), 60))
        if idles:
            found["idle_cores"] = await idle_cores(shell)
    return found


async def long_topic(rig):
    """How long a ticket takes to pass two nodes, after many on its partition, each a batch."""
    async with dev_shell(rig) as shell:
        await shell.ck("dev", "mesh", "start")
        await shell.ck("topics", "provision", "app:nodes")
        async with AIOKafkaProducer(bootstrap_servers=shell.address) as producer:
            for _ in range(rig.size(BATCHES, 100)):
                await producer.send_and_wait("tickets", b"Help", b"key", partition=0)
            await shell.ck("dev", "run", "-d", "app:nodes")  # It starts at the end of the topic.
            log = shell.spawn(rig.processes, "dev", "logs", "--follow")

            async def ticket(number):
                await producer.send_and_wait("tickets", b"Help", b"key", partition=0)
                await log.wait_for("Audited.", count=number)

            await ticket(1)
            took = [await timed(ticket(number)) for number in range(2, 7)]
        log.kill()
        return took, await idle_cores(shell)


async def measure(rig):
    rounds = [await one_round(rig, idles=number == 0) for number in range(rig.size(ROUNDS, 1))]
    tickets, idle = await long_topic(rig)

    def between(figure):
        took = [found[figure] for found in rounds]
        return f"{min(took):.1f} to {max(took):.1f} s"

    rows = {
        "Online, with the broker's start": between("online_s"),
        "From saving an edit to an answer that shows it": between("edit_s"),
        "The same, straight after a reload": between("hasty_edit_s"),
        "CPU of the idle broker and workers": f"{rounds[0]['idle_cores']:.2f} cores",
        f"With {BATCHES:,} batches on a topic: a trip through two nodes, and the idle CPU": (
            f"{statistics.median(tickets):.1f} s, {idle:.2f} cores"
        ),
    }
    show("`dev_loop`", rows)

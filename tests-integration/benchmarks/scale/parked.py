"""What runs that wait, and idle conversations, cost the worker that starts with them."""

import asyncio
from contextlib import asynccontextmanager

from benchmarks.figures import show_columns
from benchmarks.load import cpu_seconds, peak_megabytes
from benchmarks.scale.conversations import PROMPT
from benchmarks.scale.copies import ONE_PARTITION, Copier, id_of_copy
from calfkit import Allow, FaultTypes
from calfkit_core.formats.topics import APPROVALS, NodeTopics
from calfkit_core.ids import new_id
from harness import eventually
from harness.control import fault_of

COUNT = 100_000


@asynccontextmanager
async def for_approval(mesh, count):
    settings = {"role": "both", "parks": True, "provisioning": ONE_PARTITION}
    worker = await mesh.start(**settings)
    run = (await mesh.agent.start("rounds=1")).correlation_id
    [row] = await eventually(lambda: mesh.records(APPROVALS), 60)
    await worker.stop()
    copier = Copier(mesh, [run, row.key.decode()], count)
    await copier.read_journal("agent", "entry")
    await copier.fill_journals()
    await copier.fill_table(APPROVALS, row)
    yield settings
    await mesh.client.approvals.resolve(id_of_copy(row.key.decode(), count - 1), Allow())
    last = await mesh.client.attach(id_of_copy(run, count - 1))
    assert (await last.result(timeout=120)).output == "Done."


@asynccontextmanager
async def asleep(mesh, count):
    async def has_told_its_caller():
        journal = await mesh.records(NodeTopics.of("agent", mesh.name).journal)
        return any(b'"asleep"' in (record.value or b"") for record in journal)

    settings = {"role": "sleepers", "provisioning": ONE_PARTITION}
    worker = await mesh.start(**settings)
    run = (await mesh.agent.start("rounds=1")).correlation_id
    await eventually(has_told_its_caller, 60)
    await worker.stop()
    copier = Copier(mesh, [run], count)
    await copier.read_journal("agent", "entry")
    await copier.read_journal("tool", "entry")
    await copier.fill_journals()
    yield settings
    last = await mesh.client.attach(id_of_copy(run, count - 1))
    await last.cancel()
    assert (await fault_of(last)).error_type == FaultTypes.RUN_CANCELLED


@asynccontextmanager
async def conversations(mesh, count):
    settings, name = {"role": "both", "provisioning": ONE_PARTITION}, new_id()
    worker = await mesh.start(**settings)
    run = (await mesh.agent.conversation(name).execute(PROMPT, timeout=60)).correlation_id
    await worker.stop()
    copier = Copier(mesh, [run, name], count)
    await copier.read_journal("agent", "turn")
    await copier.fill_journals()
    yield settings
    last = mesh.agent.conversation(id_of_copy(name, count - 1))
    await last.execute(PROMPT, timeout=120)
    assert len(await last.history()) == 4


@asynccontextmanager
async def nothing(mesh, count):
    yield {"role": "both", "provisioning": ONE_PARTITION}


KINDS = {
    "None": nothing,
    "Parked for approval": for_approval,
    "Asleep in a tool": asleep,
    "Idle conversations": conversations,
}
"""Each fills the topics, gives the worker's settings, and at last shows that a copy is alive."""


async def cpu_at_rest(worker):
    """A worker goes on replaying its journals while it serves."""
    while True:
        before = cpu_seconds(worker.pid)
        await asyncio.sleep(2)
        if cpu_seconds(worker.pid) - before < 0.1:
            return before


async def measure(rig):
    count, columns = rig.size(COUNT, 10_000), {}
    for name, filled in KINDS.items():
        async with rig.mesh(rig.kafka, apart=True) as mesh, filled(mesh, count) as settings:
            worker, found = await mesh.restart(**settings)
            columns[name] = found | {
                "Its CPU until it has replayed every run": f"{await cpu_at_rest(worker):.1f} s",
                "Peak memory": f"{peak_megabytes(worker.pid):.0f} MB",
            }
    show_columns(f"`parked`: {count:,}", columns)

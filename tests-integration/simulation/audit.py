"""Once the faults have stopped, everything must come to an end and be tidied away."""

import asyncio

from calfkit import Client, FanoutConfig, FaultTypes
from calfkit_client.broker.retry import BrokerRetry
from calfkit_core.formats import topics
from calfkit_worker.contract.node import node_of
from calfkit_worker.store.fenced_log import FencedLog
from calfkit_worker.store.journal import Journal
from calfkit_worker.testing.transport import MemoryTransport

_PATIENCE = 400


async def reckon(world, callers):
    for _ in range(_PATIENCE):
        await asyncio.sleep(1)
        if not (left := list(_loose_ends(world, callers))) or world.ledger.problems:
            break
    if not world.ledger.problems:
        for promise, detail in left:
            world.ledger.check(False, promise, detail)
    for task in callers.tasks:
        if task.done():
            task.result()
    if not world.ledger.problems:
        await _compare_with_index(world)
    for host in world.workers:
        host.dead = True
    for node in world.nodes:
        for partition in world.broker.partitions(node_of(node).topics.journal):
            await _restore(world, node, partition)


def _loose_ends(world, callers):
    ledger, broker = world.ledger, world.broker
    for name, run in ledger.runs.items():
        if run.outcome is None:
            yield "every run ends", name
    if not all(task.done() for task in callers.tasks):
        yield "every run ends", "a caller is still waiting"
    if world.has_schedule and ledger.ticks.is_one_owed:
        yield "no tick is lost", "the last"
    for frame in sorted(ledger.journals.open_frames):
        yield "no frame left open", frame
    if world.last_write_due > world.loop.time():
        yield "quiet", "a write is on its way"
    committed = {p: at for group in broker.groups.values() for p, at in group.offsets.items()}
    for partition, log in broker.logs.items():
        if partition.topic in (topics.CANCELLATIONS, topics.APPROVALS):
            for key in _live(log):
                yield "tables end empty", f"{key} in {partition.topic}"
        is_topic = partition.topic.endswith((".input", ".return"))
        if is_topic and committed.get(partition, 0) != log.end:
            yield "every input is finished", partition


async def _compare_with_index(world):
    async with Client(MemoryTransport(world.broker)) as client:
        listed = {info.correlation_id: info for info in await client.runs.list()}
    found = {name: (info.status, info.error_type) for name, info in listed.items()}
    true = {name: _as_indexed(run) for name, run in world.ledger.runs.items()}
    world.ledger.check(found == true, "the index is true", f"{found}, not {true}")


def _as_indexed(run):
    refusal = "fault", FaultTypes.RUN_NOT_RESUMABLE
    *_, (kind, detail) = (o for _, o in sorted(run.outcomes.items()) if o != refusal)
    if kind == "ok":
        return "completed", None
    return "cancelled" if detail == FaultTypes.RUN_CANCELLED else "failed", detail


def _live(log):
    latest = {record.key: record.value for record in log.records}
    return {key: value for key, value in latest.items() if value is not None}


async def _restore(world, node, partition):
    """Take the partition as a new worker would: it must find only marks and failed frames."""

    async def first_offset(topic):
        return 0

    broker, check = world.broker, world.ledger.check
    log = FencedLog(MemoryTransport(broker), partition, FanoutConfig(), BrokerRetry())
    journal = Journal(log, node_of(node), world.now)
    await journal.restore("audit", first_offset)
    journal.backlog.take_all()
    await log.append()
    check(not journal.frames.count, "no frame left open", f"{journal.frames.ids()} in {partition}")
    for topic, tracker in journal.offsets.items():
        end = broker.logs[getattr(node_of(node).topics, topic), partition.partition].end
        check(tracker.resume_at == end, "every input is finished", f"{topic} of {partition}")
    live = _live(broker.logs[partition])
    values = {key.rsplit(b".", 2)[0] for key in live}
    marks = sum(b'"kind":"closed"' in value for value in live.values())
    kept = sum(journal.frames.get(frame_id).steps for frame_id in journal.frames.ids())
    spare = len(values) - marks - kept - len(["claim", "seal", "progress"])
    check(spare == 0, "journals stay small", f"{spare} values besides marks in {partition}")
    journal.close()

import pytest

from calfkit import FanoutConfig
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import TopicPartition, TopicSpec
from calfkit_core.scratch import open_scratch
from calfkit_worker.store.fenced_log import FencedError, FencedLog
from calfkit_worker.testing.transport import MemoryTransport

JOURNAL = TopicPartition("journal", 0)


@pytest.fixture
def claim(broker):
    """Gives a new owner, and the values that it found."""
    broker.create(TopicSpec("journal", 1, 1, {}))

    async def claim(transport=None):
        log = FencedLog(
            transport or MemoryTransport(broker), JOURNAL, FanoutConfig(), BrokerRetry()
        )
        values = list(await log.claim("group", open_scratch()))
        await log.append()
        await log.append()
        return log, [value for _, value in values]

    return claim


async def write(log, value):
    keys = log.add(value)
    await log.append()
    return keys


def compact(broker):
    log = broker.logs[JOURNAL]
    latest = {record.key: record for record in log.records}
    log.records = [r for r in log.records if latest[r.key] is r and r.value is not None]


async def test_a_stale_owners_value_never_counts(broker, claim):
    stale, _ = await claim()
    await write(stale, b"before")
    await claim()
    with pytest.raises(FencedError):
        await write(stale, b"after")
    compact(broker)
    assert (await claim())[1] == [b"before"]


async def test_a_value_survives_a_retry_that_lands_after_the_next_claim(broker, claim):
    first, _ = await claim()
    [key] = await write(first, b"one")
    await write(first, b"two")
    await claim()
    broker.append(JOURNAL, key, b"one")
    compact(broker)
    assert (await claim())[1] == [b"one", b"two"]


async def test_a_value_survives_a_retry_that_lands_during_the_next_claim(broker, claim):
    class Overtaken(MemoryTransport):
        async def append(self, partition, records):
            offsets = await super().append(partition, records)
            if late:
                broker.append(JOURNAL, late.pop(), b"one")
                compact(broker)
            return offsets

    late = await write((await claim())[0], b"one")
    assert (await claim(Overtaken(broker)))[1] == [b"one"]


async def test_a_value_that_lacks_a_chunk_is_left_out(broker, claim):
    log, _ = await claim(MemoryTransport(broker, max_message_bytes=1000))
    await write(log, b"a" * 2000)
    await write(log, b"b" * 2000)
    broker.logs[JOURNAL].records.pop()
    assert (await claim())[1] == [b"a" * 2000]


async def test_an_owner_whose_log_was_lost_is_fenced(broker, claim):
    log, _ = await claim()
    broker.delete("journal")
    broker.create(TopicSpec("journal", 1, 1, {}))
    with pytest.raises(FencedError):
        await write(log, b"orphan")
    assert (await claim())[1] == []

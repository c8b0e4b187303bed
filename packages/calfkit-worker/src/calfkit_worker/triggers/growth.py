"""When a subscribed topic gains partitions, keys move to them, and leave older records behind."""

from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.transport import Record, TopicPartition, Transport
from calfkit_core.polling import poll

_LOOK_EVERY = 0.5
_PROBED = 1_000


async def until_forwarded(
    transport: Transport, group: str, places: dict[TopicPartition, int]
) -> None:
    """Wait until the group has passed all that these partitions hold now.

    `places` says where each is read from, for as long as the group has no offset for it.
    """
    ends = {partition: (await transport.offsets(partition)).stop for partition in places}
    reached = dict(places)

    async def has_passed() -> bool:
        committed = (await transport.group(group, list(ends))).offsets
        for partition, end in ends.items():
            if (offset := committed.get(partition) or 0) > reached[partition]:
                reached[partition] = offset
            elif reached[partition] < end:
                reached[partition] = await _next_record(
                    transport, partition, reached[partition], end
                )
        return all(reached[partition] >= end for partition, end in ends.items())

    await poll(has_passed, every=_LOOK_EVERY)


async def _next_record(transport: Transport, partition: TopicPartition, at: int, end: int) -> int:
    """A group does not commit past offsets that hold no record, such as a transaction's last."""
    stored = await transport.offsets(partition)
    if stored.stop < end:
        return end  # The topic was made anew.
    start, found = max(at, stored.start), list[Record]()
    stop = min(end, start + _PROBED)
    await read_range(transport, partition, range(start, stop), found.append)
    return found[0].offset if found else max(start, stop)

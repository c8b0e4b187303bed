"""Frees a Tansu group whose leader left during a rebalance.

Tansu goes on naming that member as leader, so nobody assigns partitions, for ever. It does forget
a leader whose session runs out. So this joins under the leader's id, and then stays silent.
"""

from collections.abc import Sequence

from aiokafka.client import AIOKafkaClient
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.protocol.group import JoinGroupRequest

from calfkit_client.broker.kafka.closing import close_quickly
from calfkit_client.broker.kafka.options import KafkaOptions
from calfkit_core.ids import new_id


async def unseat_lost_leader(
    options: KafkaOptions, group: str, topics: Sequence[str], session_ms: int
) -> None:
    """A leader that is only slow keeps its place, since its own heartbeats go on."""
    client = AIOKafkaClient(**options.admin())
    protocols = [(RangePartitionAssignor.name, RangePartitionAssignor.metadata(topics).encode())]

    async def join_as(member: str) -> str:
        request = JoinGroupRequest(
            group, session_ms, session_ms, member, None, "consumer", protocols
        )
        leader: str = (await client.send(client.get_random_node(), request)).leader_id
        return leader

    try:
        await client.bootstrap()
        await join_as(await join_as(new_id()))
    finally:
        await close_quickly(client.close())

"""Notices a worker that cannot make progress, and leaves its partitions to the other replicas."""

import asyncio
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Protocol

from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import Transport, Trouble
from calfkit_core.exceptions import CalfkitError
from calfkit_core.polling import poll
from calfkit_worker.health import Harm, Problem, Problems, cause_of
from calfkit_worker.runtime.hosted_node import HostedNode

_ASIDE_FOR = 30.0
_ANSWER_WITHIN = 5.0


class GroupMember(Protocol):
    hosted: HostedNode
    group: str

    @property
    def is_hopeless(self) -> bool:
        """Whether it keeps failing for a reason that lies in this process."""

    async def join(self) -> None: ...

    async def step_aside(self) -> None:
        """Let go of every partition, and leave the group."""


def troubles_of(
    transports: Sequence[Transport], retry: BrokerRetry, nodes: str
) -> Iterator[Problem]:
    troubles = [trouble for transport in transports for trouble in transport.troubles()]
    # A broker that answers may still refuse for a time, as one that lacks replicas does.
    refusals = [Trouble(cause_of(error), False) for error in islice(retry.long_waits.values(), 1)]
    for trouble in troubles or refusals:
        harm = Harm.NOT_LIVE if trouble.is_stuck else Harm.NOT_READY
        yield harm, f"The worker of {nodes} is held up. {trouble.text}"


async def check_progress(member: GroupMember, problems: Problems) -> None:
    """Keep a member out of its group for a while, if other replicas might do better."""
    services = member.hosted.services

    def is_stuck() -> bool:
        return any(trouble.is_stuck for trouble in services.transport.troubles())

    if not (member.is_hopeless or is_stuck()) or await _is_alone(services.transport, member.group):
        return
    name, key = member.hosted.node.name, (member.hosted.node, member.group)
    sentence = f"{name!r} makes no progress here, and has left its partitions to other replicas."
    problems.report(key, Harm.NOT_LIVE, sentence)
    await member.step_aside()
    await asyncio.sleep(_ASIDE_FOR)
    await poll(lambda: not is_stuck(), every=1)
    await services.retry(member.join)
    problems.clear(key)


async def _is_alone(transport: Transport, group: str) -> bool:
    try:
        async with asyncio.timeout(_ANSWER_WITHIN):
            return (await transport.group(group, [])).members <= 1
    except (CalfkitError, TimeoutError):
        return False  # A process that is stuck may not be able to ask.

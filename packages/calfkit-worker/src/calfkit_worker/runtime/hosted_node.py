"""What the parts of a running worker share."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.room import Room
from calfkit_client.broker.transport import Transport
from calfkit_client.tables.spreads import Spreads
from calfkit_core.formats.namespace import Namespace
from calfkit_worker.config import FanoutConfig
from calfkit_worker.contract.node import Node
from calfkit_worker.scheduling.quarantine import Quarantine
from calfkit_worker.scheduling.scheduler import FrameCount, Pool
from calfkit_worker.services.control import RunControl
from calfkit_worker.services.indexer import Indexer
from calfkit_worker.services.outbox import Outbox
from calfkit_worker.services.placement import Placement
from calfkit_worker.services.presence import Presence
from calfkit_worker.steps.retries import Throttle
from calfkit_worker.user_code import Threads


@dataclass(frozen=True)
class Services:
    """One for each worker."""

    namespace: Namespace
    transport: Transport
    topics: Topics
    retry: BrokerRetry
    outbox: Outbox
    indexer: Indexer
    control: RunControl
    spreads: Spreads
    presence: Presence
    quarantine: Quarantine
    fanout: FanoutConfig
    max_workers: int


@dataclass
class HostedNode:
    """One for each node of a worker."""

    services: Services
    node: Node
    group: str
    resources: Mapping[str, Any]
    opened: Any
    """What the node's `hosted()` gave."""
    pool: Pool
    open_frames: FrameCount = field(default_factory=FrameCount)
    rooms: Mapping[str, Room] = field(default_factory=lambda: defaultdict(Room))
    """For large messages. Calls and replies each have one, so that a run can always go on."""

    @cached_property
    def throttle(self) -> Throttle:
        return Throttle(self.services.max_workers)

    @cached_property
    def threads(self) -> Threads:
        return Threads(self.services.max_workers)

    @cached_property
    def placement(self) -> Placement:
        return Placement(self.services.transport)

    @property
    def buffer_size(self) -> int:
        """How many records of a partition may wait before it is paused."""
        return max(256, 2 * self.services.max_workers)

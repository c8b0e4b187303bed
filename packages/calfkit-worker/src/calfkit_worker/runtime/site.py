"""What the parts of a running worker share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from calfkit_client.provisioning import Topics
from calfkit_client.transport import Transport
from calfkit_worker.config import FanoutConfig
from calfkit_worker.nodes.node import BaseNodeDef
from calfkit_worker.runtime.control import RunControl
from calfkit_worker.runtime.outbox import Outbox
from calfkit_worker.runtime.patience import Patience
from calfkit_worker.runtime.presence import Presence
from calfkit_worker.runtime.scheduler import Pool, Quarantine


@dataclass(frozen=True)
class Services:
    """One for each worker."""

    transport: Transport
    topics: Topics
    patiently: Patience
    outbox: Outbox
    control: RunControl
    presence: Presence
    quarantine: Quarantine
    fanout: FanoutConfig
    max_workers: int


@dataclass
class Site:
    """One for each node of a worker."""

    services: Services
    node: BaseNodeDef
    group: str
    resources: Mapping[str, Any]
    hosted: Any
    pool: Pool
    open_frames: int = 0

    @property
    def buffer_size(self) -> int:
        """How many records of a partition may wait before it is paused."""
        return max(256, 2 * self.services.max_workers)

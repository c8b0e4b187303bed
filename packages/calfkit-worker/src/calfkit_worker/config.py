"""A worker's optional tuning."""

from dataclasses import dataclass, field

from calfkit_client.broker.transport import KTableReaderTuning
from calfkit_core.limits import check_seconds, require_seconds


@dataclass(frozen=True, kw_only=True)
class ControlPlaneConfig:
    """How a worker announces its nodes and finds others.

    A replica is hidden `stale_after` seconds after its last heartbeat: by default, three of its
    own intervals. `bootstrap_servers` keeps the directory on another cluster.
    """

    heartbeat_interval: float = 30.0
    stale_after: float | None = None
    catchup_timeout: float = 30.0
    bootstrap_servers: str | None = None
    reader_tuning: KTableReaderTuning = field(default_factory=KTableReaderTuning)

    def __post_init__(self) -> None:
        _check(self, "heartbeat_interval", "catchup_timeout")
        check_seconds("stale_after", self.stale_after)
        if self.stale_after is not None and self.stale_after <= self.heartbeat_interval:
            raise ValueError(
                "stale_after must be longer than heartbeat_interval, or live nodes would vanish "
                "between heartbeats."
            )


@dataclass(frozen=True, kw_only=True)
class FanoutConfig:
    """How a node reads its journal, which is where fan-out batches live.

    The timeouts are how long a read may stall before it starts again: `catchup_timeout` for a
    restore, and `barrier_timeout` for the check on records that another writer added.
    """

    reader_tuning: KTableReaderTuning = field(default_factory=KTableReaderTuning)
    catchup_timeout: float = 30.0
    barrier_timeout: float = 30.0

    def __post_init__(self) -> None:
        _check(self, "catchup_timeout", "barrier_timeout")


def _check(config: ControlPlaneConfig | FanoutConfig, *durations: str) -> None:
    for name in durations:
        require_seconds(name, getattr(config, name))
    if not isinstance(config.reader_tuning, KTableReaderTuning):
        raise ValueError(f"reader_tuning is a KTableReaderTuning, not {config.reader_tuning!r}.")

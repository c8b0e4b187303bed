"""The timings and workarounds that depend on which broker this is."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class BrokerProfile:
    session_timeout_ms: int
    heartbeat_interval_ms: int
    fetch_wait_ms: int
    idle_fetch_wait_ms: int | None = None
    """Set for a broker that polls its log: readers then vary their wait (see `FetchWait`)."""
    table_fetch_wait_ms: int | None = None
    end_offset_lags: bool = False
    """The broker's "latest" offset is just past the first record of its last batch."""
    shows_gaps: bool = False
    """A fetch may return a batch while the one before it is still being written (see `Gaps`)."""
    loses_leaders: bool = False
    """A group may wait for ever for a leader that has left (see `unseat_lost_leader`)."""
    is_minimal: bool = False
    """It has no replicas and no transactions, and cannot add partitions."""


PROFILES = {
    "kafka": BrokerProfile(
        session_timeout_ms=10_000, heartbeat_interval_ms=1000, fetch_wait_ms=250
    ),
    # Joining a Tansu group takes up to twice the session timeout, and a fetch sleeps for half
    # of its remaining wait instead of waking when a record comes.
    "tansu": BrokerProfile(
        session_timeout_ms=1500,
        heartbeat_interval_ms=300,
        fetch_wait_ms=16,
        idle_fetch_wait_ms=1000,
        table_fetch_wait_ms=100,
        end_offset_lags=True,
        shows_gaps=True,
        loses_leaders=True,
        is_minimal=True,
    ),
}


def profile_for(cluster_id: str | None) -> BrokerProfile:
    return PROFILES["tansu" if cluster_id in ("tansu_cluster", "nisshi_cluster") else "kafka"]

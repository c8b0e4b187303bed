"""Keeps aiokafka's log to what needs attention, for Calfkit's own connections only.

aiokafka logs a normal rebalance as a warning, and an outage ten times a second per connection.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from aiokafka.errors import (
    GroupCoordinatorNotAvailableError,
    NotLeaderForPartitionError,
    UnknownTopicOrPartitionError,
)

_REPEAT_AFTER = 30.0
_ROUTINE = {
    "Heartbeat failed for group %s because it is rebalancing",
    "Marking the coordinator dead (node %s)for group %s.",
    # A commit only serves those who watch lag, and the member rejoins by itself.
    "OffsetCommit failed for group %s due to group error (%s), will rejoin",
    # This one comes back to the caller as an error, with advice.
    'Unable connect to "%s:%s": %s',
    # A table says this whenever it is opened.
    "Updating subscribed topics to: %s",
    # Readers and tables report these themselves, with advice.
    "Not authorized to read from topic %s.",
    "Topic %s not found in cluster metadata",
}
_TABLE_REPLACED = ("KafkaTable reader for topic=%s DIED", "barrier() could not")

_ours = ContextVar("calfkit_kafka", default=False)
_last_logged: dict[tuple[str, int], float] = {}


@contextmanager
def hushed() -> Iterator[None]:
    """Covers this block, and the background tasks of any client started in it."""
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)


def _needs_attention(record: logging.LogRecord) -> bool:
    if not _ours.get():
        return True
    if str(record.msg) in _ROUTINE or str(record.msg).startswith(_TABLE_REPLACED):
        return False
    if record.levelno < logging.WARNING:
        return True
    # A new cluster has no coordinator, and a new topic no leader, for a moment. Both are retried.
    # A topic that is gone, such as a closed client's inbox, is reported to the caller.
    expected = any(
        arg in (NotLeaderForPartitionError, UnknownTopicOrPartitionError)
        or isinstance(arg, GroupCoordinatorNotAvailableError)
        for arg in record.args or ()
    )
    if expected:
        return False
    line = record.name, record.lineno
    if record.created - _last_logged.get(line, 0) < _REPEAT_AFTER:
        return False
    _last_logged[line] = record.created
    return True


def _is_not_a_late_commit(record: logging.LogRecord) -> bool:
    """aiokafka carries on with a commit that timed out, and leaves its error for asyncio to log.

    That happens outside our context, so this one filter covers other clients' commits too.
    """
    return "coro=<GroupCoordinator._do_commit_offsets()" not in str(record.msg)


def _is_not_a_start_cut_short(record: logging.LogRecord) -> bool:
    """A client that is cancelled as it starts leaves a connection, which the collector closes.

    That too happens outside our context. A client that nobody closed is still reported by name.
    """
    error = record.exc_info and record.exc_info[1]
    is_collected = isinstance(error, RuntimeError) and "already awaited" in str(error)
    if record.name == "aiokafka.conn":
        return not is_collected
    return not str(record.msg).startswith("Unclosed AIOKafkaConnection")


logging.getLogger("asyncio").addFilter(_is_not_a_late_commit)
logging.getLogger("asyncio").addFilter(_is_not_a_start_cut_short)
logging.getLogger("aiokafka.conn").addFilter(_is_not_a_start_cut_short)
logging.getLogger("ktables.kafka_table").addFilter(_needs_attention)
for _module in (
    "",
    ".cluster",
    ".consumer.fetcher",
    ".consumer.group_coordinator",
    ".consumer.subscription_state",
):
    logging.getLogger(f"aiokafka{_module}").addFilter(_needs_attention)

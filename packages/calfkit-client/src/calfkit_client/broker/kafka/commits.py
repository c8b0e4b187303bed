"""Ties a committed offset to the log that it is of.

A broker that has come back empty takes a commit even from a member that it has forgotten, and
aiokafka goes on sending one until the topic is there again. Such an offset would skip new records.
"""

from aiokafka.structs import OffsetAndMetadata

from calfkit_client.broker.kafka.protocol import TopicLayout

_MARK = "calf.topic_id="


def commit_of(offset: int, topic_id: str | None) -> OffsetAndMetadata:
    return OffsetAndMetadata(offset, f"{_MARK}{topic_id}" if topic_id else "")


def is_marked(commit: OffsetAndMetadata) -> bool:
    """One that an operator or an earlier release made is not."""
    return bool(commit.metadata and commit.metadata.startswith(_MARK))


def is_of_another_log(commit: OffsetAndMetadata, topic: TopicLayout | None) -> bool:
    topic_id = topic.info.id if topic else None
    return bool(topic_id) and is_marked(commit) and commit != commit_of(commit.offset, topic_id)

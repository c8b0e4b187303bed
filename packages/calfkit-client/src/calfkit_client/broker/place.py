"""Where a reader is in one partition, and in which of the logs that have had its topic's name."""

from dataclasses import dataclass

from calfkit_client.broker.transport import Jump, JumpCause


@dataclass
class Place:
    offset: int
    topic_id: str | None
    is_deleted: bool = False

    def is_in(self, topic_id: str | None) -> bool:
        """Whether the offset means anything in the topic that now has this id."""
        return not self.is_deleted and (topic_id is None or self.topic_id in (None, topic_id))

    def find_gone(self) -> Jump | None:
        was_deleted, self.is_deleted = self.is_deleted, True
        return None if was_deleted else self.jump("deleted", self.offset)

    def find(self, topic_id: str | None) -> Jump | None:
        is_the_same = self.is_in(topic_id)
        self.topic_id, self.is_deleted = topic_id, False
        return None if is_the_same else self.jump("remade", 0)

    def jump(self, cause: JumpCause, offset: int) -> Jump:
        start, self.offset = self.offset, offset
        return Jump(cause, start, offset, self.topic_id)

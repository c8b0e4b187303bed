"""What keeps one mesh apart from the others on its cluster: its names and its ids."""

import os
import re
from dataclasses import dataclass

from calfkit_core.formats import topics
from calfkit_core.ids import derive_id
from calfkit_core.limits import MAX_TOPIC_CHARS, check_topic

VARIABLE = "CALFKIT_NAMESPACE"
NAMESPACE_HEADER = "calf.namespace"
"""On a record that a namespace writes to a user's topic, which other namespaces may read."""

# With no dot in a name, no namespace's prefix begins another's.
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_RESERVED = ("calf", "agent", "tool", "toolbox", "consumer")
_NAMED_INBOX = "calf.named."


@dataclass(frozen=True, slots=True)
class Namespace:
    """Records and code use plain names. Only the broker sees those with the prefix."""

    name: str | None = None

    @classmethod
    def parse(cls, given: str | None, option: str = "namespace=") -> "Namespace":
        """Read `given`, or else `CALFKIT_NAMESPACE`. A blank one means no namespace."""
        source = VARIABLE if given is None else option
        text = os.environ.get(VARIABLE, "") if given is None else given
        if not isinstance(text, str):
            raise TypeError(f"A namespace is a string, not {type(text).__name__}.")
        name = text.strip().lower()
        if name and not (text.strip().isascii() and _NAME.fullmatch(name)):
            raise ValueError(
                f"{text!r:.80} ({source}) is not a valid namespace. Use 1 to 64 letters, digits, "
                "'-' or '_' (ASCII only), with a letter or digit first. It may have no '.'."
            )
        if name in _RESERVED:
            raise ValueError(
                f"{text!r} ({source}) cannot be a namespace, since the topics of a mesh with no "
                "namespace begin with that word. Choose another."
            )
        return cls(name or None)

    @property
    def prefix(self) -> str:
        return f"{self.name}." if self.name else ""

    def topic(self, plain: str) -> str:
        """Return the broker's name for a topic. A user's own topic keeps its name."""
        return self.prefix + plain if topics.is_calfkits(plain) else plain

    def plain(self, topic: str) -> str:
        """Undo `topic()`."""
        rest = topic.removeprefix(self.prefix)
        return rest if topics.is_calfkits(rest) else topic

    def group(self, plain: str) -> str:
        # The prefix alone would give the groups of an agent `staging.desk` with no namespace.
        return f"{self.prefix}calf.{plain}" if self.name else plain

    def inbox(self, given: str) -> str:
        """Return the plain name of an `inbox_topic`, which may be a client's own `inbox_topic`."""
        plain = self.plain(check_topic(given))
        if self.name and not topics.is_calfkits(plain):
            plain = _NAMED_INBOX + plain
        if (excess := len(self.topic(plain)) - MAX_TOPIC_CHARS) > 0:
            raise ValueError(
                f"In the namespace {self.name!r}, the inbox {given!r:.80} would have too long a "
                f"name for Kafka. Shorten it by {excess} characters."
            )
        return plain

    def is_anothers(self, topic: str) -> bool:
        """Whether this is the broker's name for a topic of another namespace."""
        first, _, rest = topic.partition(".")
        is_namespace = _NAME.fullmatch(first) and first not in (self.name, *_RESERVED)
        return bool(is_namespace) and topics.is_calfkits(rest)

    def derive_id(self, *parts: str | int) -> str:
        """Derive an id that no other namespace has. Those derived from it then differ too."""
        derived = derive_id(*parts)
        return derive_id("namespace", self.name, derived) if self.name else derived

"""The names of the framework's own topics."""

import re
from dataclasses import dataclass

AGENTS = "calf.agents"
CAPABILITIES = "calf.capabilities"
CANCELLATIONS = "calf.cancellations"
APPROVALS = "calf.approvals"
DEAD_LETTERS = "calf.deadletters"
TABLES = (AGENTS, CAPABILITIES, CANCELLATIONS, APPROVALS)
SHARED = (*TABLES, DEAD_LETTERS)
BOOKMARKS = "calf.bookmarks"
"""A table that only the nodes with subscriptions use, and that they can do without."""
INBOX_LEASES = "calf.inboxes"
"""A table that only the clients with an unnamed inbox use, and that they can do without."""
CONVERSATIONS = "calf.conversations"
"""A table that only the clients of conversations use."""
RUNS = "calf.runs"
RUN_STEPS = "calf.runs.steps"
RUN_INDEX = (RUNS, RUN_STEPS)
"""How runs ended, and all their other steps. Workers can do without them."""

TOKEN_KEYS = "calf.tokenkeys"
"""A table that only the tools which defer their calls use, and whoever answers those."""

EPHEMERAL_INBOX = "calf.inbox."
SERVER_INBOX = "calf.server.inbox"
"""The inbox that all servers share. A caller's grant on the other inboxes must not cover it."""
SERVER_RECEIPTS = "calf.server.receipts"
JOURNAL = "calf.journal."

_OWN = re.compile(
    r"(?P<kind>agent|toolbox|consumer|tool|calf\.schedule)\.(?P<name>.+)\.private\.(input|return)"
    r"|calf\.journal\.((?P<journal_kind>tool|toolbox|consumer|calf\.schedule)\.)?"
    r"(?P<journal_name>.+)"
    r"|tool\.(?P<tool>[^.]+)\.input"
)
_RESERVED_NAME = re.compile(r"^(tool|toolbox|consumer|calf\.schedule)\.|\.forward$")
_TOOL_OUTPUT = re.compile(r"tool\.[^.]+\.output")


@dataclass(frozen=True, slots=True)
class NodeTopics:
    """A node's own topics. They have the same partition count, and one owner per partition."""

    kind: str
    name: str
    input: str
    returns: str
    journal: str
    group: str
    """The consumer group, unless the worker names another."""

    @property
    def names(self) -> tuple[str, str, str]:
        return self.input, self.returns, self.journal

    @classmethod
    def of(cls, kind: str, name: str) -> "NodeTopics":
        # A custom node is addressed as an agent is, so `client.agent(name)` reaches both.
        kind = "agent" if kind == "node" else kind
        stem = f"calf.{kind}.{name}" if kind == "schedule" else f"{kind}.{name}"
        unique = name if kind == "agent" else stem  # A tool may have an agent's name.
        return cls(
            kind=kind,
            name=name,
            input=f"{stem}.input" if kind == "tool" else f"{stem}.private.input",
            returns=f"{stem}.private.return",
            journal=JOURNAL + unique,
            group=unique,
        )

    @classmethod
    def containing(cls, topic: str) -> "NodeTopics | None":
        if not (found := _OWN.fullmatch(topic)):
            return None
        kind = "tool" if found["tool"] else found["kind"] or found["journal_kind"] or "agent"
        name = found["tool"] or found["name"] or found["journal_name"]
        return cls.of(kind.removeprefix("calf."), name)


def agent_input(name: str) -> str:
    return NodeTopics.of("agent", name).input


def forwarding_group(group: str, node: str) -> str:
    """Two nodes that share a `group_id` and a topic must each still get all of it."""
    return f"{group}.forward" if group == node else f"{group}.{node}.forward"


def is_calfkits(topic: str) -> bool:
    """Whether Calfkit chose this name. Any other topic is a user's own."""
    return topic.startswith("calf.") or is_own(topic)


def is_reserved_name(name: str) -> bool:
    """Whether a node of this name could share another's journal or consumer group."""
    return bool(_RESERVED_NAME.search(name))


def is_shared(topic: str) -> bool:
    return topic in (*SHARED, *RUN_INDEX, BOOKMARKS, INBOX_LEASES, CONVERSATIONS, TOKEN_KEYS)


def is_made_by_reader(topic: str) -> bool:
    """Whether a client or a server makes this topic for itself, so that no worker ever does."""
    return topic.startswith(EPHEMERAL_INBOX) or topic in (SERVER_INBOX, SERVER_RECEIPTS)


def is_compacted(topic: str) -> bool:
    return topic in (
        *TABLES,
        BOOKMARKS,
        INBOX_LEASES,
        CONVERSATIONS,
        TOKEN_KEYS,
    ) or topic.startswith(JOURNAL)


def is_own(topic: str) -> bool:
    """Whether a worker creates this topic when it is missing, even with provisioning off."""
    return is_shared(topic) or bool(_OWN.fullmatch(topic) or _TOOL_OUTPUT.fullmatch(topic))

"""The rows of the small tables that every process may read."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from calfkit_core.events import PermissionRequest
from calfkit_core.formats.wire import Address, Decision, Moment, Timestamp, Topic
from calfkit_core.values import Frozen, Versioned


class ToolBinding(Frozen):
    """A tool as a model sees it, and how to call it. `remote_name` is its name at its host."""

    name: str
    description: str | None = None
    parameters_schema: dict[str, Any]
    topic: Topic
    remote_name: str | None = None
    timeout: float | None = None
    history: bool = False
    run_context: bool | None = Field(default=None, description="Calls fill in a `RunContext`.")
    strict: bool | None = None
    needs_approval: bool | None = None


class TickRule(Frozen):
    """When a schedule fires: by `cron` in `timezone`, or at each multiple of `every` seconds."""

    cron: str | None = None
    timezone: str | None = None
    every: float | None = None


class Link(Frozen):
    """A node's word that it may use another node, or a topic. Only drawings of the mesh read it."""

    how: str = Field(description="call, consult, handoff, starts, publishes or subscribes.")
    kind: str = Field(description="The other node's kind, or topic.")
    name: str | None = Field(default=None, description="Absent for every one that is online.")


class Heartbeat(Versioned):
    """One replica's word that it serves a node. Keyed by `<kind>/<name>/<replica>`."""

    name: str
    kind: str
    description: str | None = None
    tools: list[ToolBinding] = Field(default_factory=list)
    ticks: TickRule | None = None
    links: list[Link] | None = None
    worker: str | None = None
    group: str | None = None
    started: Timestamp = 0
    last_seen: Timestamp = 0
    stale_after: float = 0


class Cancellation(Versioned):
    """A run that must stop. Keyed by its correlation id."""

    at: Timestamp
    erased: bool | None = Field(
        default=None, description="It has ended, and no peer is to keep a frame of it. Version 2."
    )


class Spread(Versioned):
    """How many partitions hold an agent's conversations. Keyed by `<input topic>/<any id>`.

    The first in the log stands. `<input topic>#runs/<any id>` is for runs with a chosen id.
    """

    partitions: int = Field(ge=1)


class Bookmark(Versioned):
    """Where a node goes on in a subscribed topic. Keyed by `<node>/<topic>/<partition>`."""

    offset: int = Field(ge=0)
    topic_id: str | None = None


class Lease(Versioned):
    """A client's word that it still reads its unnamed inbox. Keyed by the inbox."""

    at: Timestamp


RequestStage: TypeAlias = Literal["waiting", "left", "answered"]


class Receipt(Versioned):
    """A server's word on a start. Keyed by the correlation id, of which the first row stands."""

    agent: str
    conversation: str | None = None
    start_id: str
    digest: str | None = None
    at: Moment
    is_sent: bool = Field(description="The broker has the start. Until then it only holds the id.")
    attempt: int | None = Field(default=None, description="That of a resume.")
    stage: RequestStage | None = Field(
        default=None, description="Makes it a note of a request for the run that has no key."
    )
    retry: int | None = Field(default=None, description="How often that request was sent before.")


class TokenKey(Versioned):
    """A secret that signs completion tokens. Keyed by an id. The lowest signs, and all verify."""

    secret: str = Field(min_length=32, repr=False)


class ApprovalRow(Versioned):
    """A call that waits for a person. Keyed by the request's id."""

    kind: Literal["request"] = "request"
    correlation_id: str
    agent: str
    request: PermissionRequest
    waiter: Address
    requested_at: Moment | None = None
    expires: Timestamp | None = None


class DecisionRow(Versioned):
    """One attempt to settle an approval, under a key of its own. The first in the log wins."""

    kind: Literal["decision"] = "decision"
    approval_id: str
    decision: Decision


ApprovalsRow: TypeAlias = Annotated[ApprovalRow | DecisionRow, Field(discriminator="kind")]

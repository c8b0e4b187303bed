"""All that the engine and the runtime know of a node."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, ClassVar, Protocol, TypeAlias

from calfkit_core.budget import Budget
from calfkit_core.content.parts import ContentPart, to_parts
from calfkit_core.content.transcript import RawMessage
from calfkit_core.content.typed.writing import typed_parts
from calfkit_core.exceptions import NodeFaultError
from calfkit_core.faults import ErrorReport, FaultTypes, report_exception
from calfkit_core.formats.rows import Link, ToolBinding
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.formats.wire import CallMessage, ReplyMessage, ToolCallRef
from calfkit_core.permissions import PermissionPolicy
from calfkit_core.retry import Retry
from calfkit_worker.contract.actions import Request
from calfkit_worker.contract.context import SeamContext, StepServices, ToolCallResult
from calfkit_worker.contract.timetable import Timetable
from calfkit_worker.contract.triggers import TriggerRecord

Seam: TypeAlias = Callable[..., Any]
Announce: TypeAlias = Callable[[Sequence[ToolBinding] | None], None]
"""Lists a node in the directory with these tools, or with `None` takes it out."""


class Definition(Protocol):
    """The object that a user makes, and may subclass. It keeps its `Node` out of their way."""

    node_id: str
    description: str | None
    subscribe_topics: list[str]
    publish_topic: str | None
    __calfkit_node__: "Node"


def node_of(definition: Definition) -> "Node":
    return definition.__calfkit_node__


class Node(ABC):
    """How one kind of node behaves. Only `body` has no default."""

    kind: ClassVar[str]
    """Names its topics and its heartbeat. Behaviour goes by the other members."""
    context_type: ClassVar[type[SeamContext]] = SeamContext
    is_leaf: ClassVar[bool] = False
    """It makes no calls, so its answer needs no journal entry."""
    only_observes: ClassVar[bool] = False
    """It takes any message as a call, answers nobody, and is told of cancelled runs too."""
    converses: ClassVar[bool] = False
    """It takes prompts and histories, and may ask a person for approval."""

    repeat_safe = True
    parallel = False
    """One run's calls to it may overlap."""
    may_defer = False
    """It may ask for a completion token, and leave its call for someone else to answer."""
    retry: Retry | None = None
    keep_conversations: float | None = None
    timeout: float | None = None
    """The longest that it may sleep over a call."""
    timetable: Timetable | None = None
    """It is called at each tick of this."""
    permission: PermissionPolicy | None = None
    prompt_from: Callable[[TriggerRecord], Any] | None = None
    ordered = True
    """The records of its subscribed topics that share a key run one after another."""
    publish_as: Callable[[Any], Any] | None = None

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.name = definition.node_id
        self.topics = NodeTopics.of(self.kind, self.name)
        self.seams: dict[str, list[Seam]] = defaultdict(list)

    @property
    def publish_topic(self) -> str | None:
        return self.definition.publish_topic

    @property
    def public_topics(self) -> list[str]:
        return [topic for topic in self.definition.subscribe_topics if topic != self.topics.input]

    def topic_names(self) -> list[str]:
        """Every topic that it reads or writes, as far as is known before it runs."""
        return [*self.topics.names, *self.public_topics, *filter(None, [self.publish_topic])]

    def links(self) -> list[Link]:
        """What it is declared to call, read and write, for a drawing of the mesh."""
        links = [Link(how="subscribes", kind="topic", name=topic) for topic in self.public_topics]
        if self.publish_topic:
            links.append(Link(how="publishes", kind="topic", name=self.publish_topic))
        return links

    def discovers(self) -> set[str]:
        """The kinds of node that it looks up in the directory."""
        return set()

    @asynccontextmanager
    async def hosted(self, announce: Announce) -> AsyncIterator[Any]:
        """Wraps the time that one worker serves the node. Steps are given what it yields."""
        announce([])
        yield None

    def outage(self, hosted: Any) -> str | None:
        """Say why it cannot serve just now, if so. It is given what `hosted` yielded."""
        return None

    def span(self) -> tuple[str, dict[str, str]]:
        """The name and attributes of a step's span."""
        return f"process {self.name}", {}

    def is_repeat_safe(self, call: CallMessage) -> bool:
        """Whether this call may run again after a worker stopped during it."""
        return self.repeat_safe or bool(call.relays_to)

    def may_call(self, request: Request) -> bool:
        """Whether it still has the tool of a call, which may have waited through a deploy."""
        return True

    async def read_edit(
        self, call: ToolCallRef, args: dict[str, Any], services: StepServices
    ) -> dict[str, Any]:
        """Return what a tool would get of a person's arguments, or raise a `ValueError`."""
        return args

    def overlaps(self, call: CallMessage) -> bool:
        """Whether this call's steps may run beside other steps of its run at this node."""
        # A leaf's calls take turns by their key.
        return self.parallel or self.is_leaf or bool(call.parallel)

    def key_of(self, call: CallMessage) -> str | None:
        """Calls with one key are served one after another, each until its frame closes.

        A node that makes calls cannot use the run's id: a consult that came back would deadlock.
        """
        if call.is_ordered and call.trigger and call.trigger.key:
            return f"\n{call.trigger.key.hex()}"  # No id of a run or a conversation begins so.
        if self.is_leaf:
            return None if self.parallel else call.correlation_id
        return call.conversation.id if call.conversation and (call.turn_of or call.action) else None

    def withholds_text(self) -> bool:
        """Whether its caller may see no model's words but the output, not even a callee's."""
        return False

    def budget_for(self, given: Budget | None) -> Budget | None:
        return given

    def payload(self, body: Any) -> Any:
        """Read a call's body as `ctx.payload`."""
        return body

    def prepare(self, ctx: SeamContext) -> None:  # noqa: B027
        """Bring the state up to date with the input, before any seam sees it."""

    @abstractmethod
    async def body(self, ctx: SeamContext) -> Any:
        """Return the output, or an action."""

    def parts_of(self, output: Any, *, from_seam: bool) -> list[ContentPart]:
        """Write an output for its reader. A tool's is read by a model, which needs no types."""
        return to_parts(output) if self.is_leaf else typed_parts(output)

    def record_output(self, ctx: SeamContext, parts: list[ContentPart]) -> None:  # noqa: B027
        """Bring the state into line with an output that came from a seam."""

    def record_fault(self, ctx: SeamContext) -> None:  # noqa: B027
        """Take out of the state an output that the step failed to give."""

    async def plain_record(self, ctx: SeamContext, reply: ReplyMessage) -> bytes | None:
        """Return what `publish_as` makes of an output."""
        return None

    def record_results(self, results: list[ToolCallResult]) -> list[RawMessage]:
        """Make the messages that answer these calls of a model's."""
        return []

    def describe(self, error: BaseException) -> ErrorReport:
        return report_exception(error)

    def report_of(self, error: BaseException) -> ErrorReport:
        """The fault that was raised on purpose, or else a description of the exception."""
        return error.report if isinstance(error, NodeFaultError) else self.describe(error)

    def may_pass(self, error: BaseException, report: ErrorReport) -> bool:
        """Whether `retry` applies to this failure of the body."""
        return report.retryable

    def is_throttled(self, report: ErrorReport) -> bool:
        """Whether a failure that may pass would strike the node's other calls too."""
        return False

    def may_have_acted(self, error: BaseException) -> bool:
        """Whether a body that raised this was cut off, rather than knowing that it had failed."""
        report = self.report_of(error)
        return report.error_type in (FaultTypes.DEADLINE_EXCEEDED, FaultTypes.DELIVERY_INTERRUPTED)

"""What every kind of node has, and what the engine asks of it."""

import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, ClassVar, TypeAlias

from calfkit_client import tracing
from calfkit_core.budget import Budget
from calfkit_core.exceptions import RegistryConfigError
from calfkit_core.faults import ErrorReport, report_exception
from calfkit_core.limits import check_node_name, check_topic
from calfkit_core.parts import ContentPart
from calfkit_core.permissions import PermissionPolicy
from calfkit_core.rows import ToolBinding
from calfkit_core.topics import SHARED, NodeTopics, is_compacted
from calfkit_worker.lifecycle import HookT, Lifecycle
from calfkit_worker.nodes.context import SeamContext
from calfkit_worker.user_code import accepts

Seam: TypeAlias = Callable[..., Any]
Seams: TypeAlias = Seam | Sequence[Seam] | None
Announce: TypeAlias = Callable[[Sequence[ToolBinding] | None], None]
"""Lists a node in the directory with these tools, or with `None` takes it out."""

_RESERVED_NAME = re.compile(r"^(tool|toolbox|consumer)\.|\.forward$")
_SEAM_ARGUMENTS = {
    "before_node": ("ctx",),
    "after_node": ("ctx", "output"),
    "on_node_error": ("ctx", "fault"),
    "on_callee_error": ("ctx", "fault"),
    "on_tool_error": ("tool_call", "ctx", "report"),
}


class BaseNodeDef(Lifecycle):
    """Anything that a `Worker` can host."""

    _kind: ClassVar[str]
    _context_type: ClassVar[type[SeamContext]] = SeamContext
    _is_leaf: ClassVar[bool] = False
    """It makes no calls, so its answer needs no journal entry."""

    _repeat_safe = True
    _parallel = False
    _permission: PermissionPolicy | None = None
    _prompt_from: Callable[..., Any] | None = None

    def __init__(
        self,
        node_id: str,
        subscribe_topics: str | Iterable[str] | None = None,
        publish_topic: str | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__()
        self.node_id: str = check_node_name(node_id)
        if _RESERVED_NAME.search(node_id):
            raise ValueError(
                f"{node_id!r} could be taken for another node's journal or consumer group. A name "
                "cannot start with 'tool.', 'toolbox.' or 'consumer.', or end with '.forward'."
            )
        self.description: str | None = description
        given = [subscribe_topics] if isinstance(subscribe_topics, str) else subscribe_topics
        self.subscribe_topics: list[str] = list(dict.fromkeys(map(check_topic, given or ())))
        self.publish_topic: str | None = publish_topic
        self._topics = NodeTopics.of(self._kind, node_id)
        self._seams: dict[str, list[Seam]] = {name: [] for name in _SEAM_ARGUMENTS}
        self._check_topics()

    @property
    def name(self) -> str:
        """The same as `node_id`."""
        return self.node_id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.node_id!r}>"

    def before_node(self, seam: HookT) -> HookT:
        """Run `seam(ctx)` before the body. A value other than `None` is used in its place."""
        return self._add_seam("before_node", seam)

    def after_node(self, seam: HookT) -> HookT:
        """Run `seam(ctx, output)` on the output. A value other than `None` replaces it."""
        return self._add_seam("after_node", seam)

    def on_node_error(self, seam: HookT) -> HookT:
        """Run `seam(ctx, fault)` if this node raises. A value other than `None` is its output."""
        return self._add_seam("on_node_error", seam)

    def on_callee_error(self, seam: HookT) -> HookT:
        """Run `seam(ctx, fault)` if a call fails. A value other than `None` is its result."""
        return self._add_seam("on_callee_error", seam)

    def _check_topics(self) -> None:
        taken = [t for t in self._public_topics() if is_compacted(t) or t == self._topics.returns]
        if (published := self.publish_topic) is not None:
            if check_topic(published) in (*self.subscribe_topics, self._topics.input):
                raise ValueError(f"{self.node_id!r} would read its own output on {published!r}.")
            if published in SHARED or NodeTopics.containing(published):
                taken.append(published)
        if taken:
            raise ValueError(f"The topic {taken[0]!r} is Calfkit's own. Choose another.")

    def _add_seams(self, **given: Seams) -> None:
        for name, seams in given.items():
            for seam in [seams] if callable(seams) else seams or ():
                self._add_seam(name, seam)

    def _add_seam(self, name: str, seam: HookT) -> HookT:
        self._seams[name].append(check_seam(name, seam))
        return seam

    def _public_topics(self) -> list[str]:
        return [topic for topic in self.subscribe_topics if topic != self._topics.input]

    def _topic_names(self) -> list[str]:
        return [*self._topics.names, *self._public_topics(), *filter(None, [self.publish_topic])]

    def _discovers(self) -> set[str]:
        """The kinds of node that it looks up in the directory."""
        return set()

    @asynccontextmanager
    async def _hosted(self, announce: Announce) -> AsyncIterator[Any]:
        """Wraps the time that one worker serves the node."""
        announce([])
        yield None

    def _span(self) -> tuple[str, dict[str, str], tracing.SpanKind]:
        return f"process {self.node_id}", {}, tracing.SpanKind.CONSUMER

    def _budget_for(self, given: Budget | None) -> Budget | None:
        return given

    def _payload(self, body: Any) -> Any:
        return body

    def _prepare(self, ctx: SeamContext) -> None:
        """Bring the state up to date with the input, before any seam sees it."""

    async def _body(self, ctx: SeamContext) -> Any:
        raise NotImplementedError

    def _record_output(self, ctx: SeamContext, parts: list[ContentPart]) -> None:
        """Bring the state into line with an output that came from a seam."""

    def _describe(self, error: BaseException) -> ErrorReport:
        return report_exception(error)


def check_seam(name: str, seam: HookT) -> HookT:
    arguments = _SEAM_ARGUMENTS[name]
    if not accepts(seam, len(arguments)):
        raise RegistryConfigError(
            f"{name} takes a function of ({', '.join(arguments)}), and {seam!r:.80} is not one."
        )
    return seam

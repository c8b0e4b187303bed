"""Nodes that watch a topic and answer nobody."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias

from pydantic import ConfigDict
from typing_extensions import TypeVar

from calfkit_core.content.history import History
from calfkit_core.content.parts import ContentPart, adapter_for
from calfkit_core.content.state import State
from calfkit_core.content.typed.reading import read_output
from calfkit_core.exceptions import RegistryConfigError
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.wire import ReplyMessage
from calfkit_worker.contract.context import SeamContext, step_of
from calfkit_worker.contract.node import Definition, Node
from calfkit_worker.lifecycle import HookT
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.user_code import accepts, call_user

OutputT = TypeVar("OutputT", default=Any)


class _ReadOnlyState(State):
    model_config = ConfigDict(frozen=True)


@dataclass(frozen=True, kw_only=True)
class ConsumerContext(Generic[OutputT]):
    """One message on a consumer's topic. `output` is `None` for a call, an event or a fault."""

    output: OutputT | None
    output_parts: list[ContentPart]
    fault: ErrorReport | None
    state: State
    state_elided: bool
    correlation_id: str
    idempotency_key: str
    emitter_node_id: str | None
    emitter_node_kind: str | None
    deps: Mapping[str, Any]
    resources: Mapping[str, Any]

    @property
    def message_history(self) -> History:
        return self.state.message_history

    @property
    def metadata(self) -> Any:
        return self.state.metadata


ConsumerFn: TypeAlias = Callable[[ConsumerContext[OutputT]], Awaitable[None] | None]
"""A consumer's function, plain or async."""


class ConsumerNode(BaseNodeDef, Generic[OutputT]):
    """A function that sees every message on its topics. If it raises, that is a dead letter."""

    def __init__(
        self,
        consume: ConsumerFn[OutputT],
        *,
        subscribe_topics: str | Iterable[str],
        agent_output_type: Any = Any,
        name: str | None = None,
    ) -> None:
        if not accepts(consume, 1):
            raise RegistryConfigError(f"A consumer is a function of (ctx), not {consume!r:.80}.")
        own_name = getattr(consume, "__name__", "")
        if name is None and not own_name.isidentifier():
            raise ValueError("This consumer's function has no name. Give it one with name=.")
        super().__init__(own_name if name is None else name, subscribe_topics)
        if not self.subscribe_topics:
            raise ValueError(f"The consumer {self.node_id!r} needs at least one topic.")
        adapter_for(agent_output_type)  # An unusable type fails here, not on the first message.
        self._define(_Consumer(self, consume, agent_output_type))

    def _add_seam(self, name: str, seam: HookT) -> HookT:
        raise RegistryConfigError(f"A consumer has no seams. Put {name}'s logic in its function.")


class _Consumer(Node):
    kind = "consumer"
    is_leaf = True
    only_observes = True

    def __init__(self, definition: Definition, consume: ConsumerFn[Any], output_type: Any) -> None:
        super().__init__(definition)
        self._consume = consume
        self._output_type = output_type

    async def body(self, ctx: SeamContext) -> None:
        reply = ctx.payload if isinstance(ctx.payload, ReplyMessage) else None
        await call_user(self._consume, observed(ctx, reply, self._output_type))


def observed(
    ctx: SeamContext, reply: ReplyMessage | None, output_type: Any
) -> ConsumerContext[Any]:
    """Show a reply, or some other message, with the state and the deps of `ctx`."""
    answered = reply is not None and reply.report is None
    parts, emitter = reply.parts if reply else [], reply or step_of(ctx).call
    return ConsumerContext(
        output=read_output(parts, output_type) if answered else None,
        output_parts=parts,
        fault=reply.report if reply else None,
        state=_ReadOnlyState(**dict(ctx.state)),
        state_elided=bool(reply and reply.state_elided),
        correlation_id=ctx.correlation_id,
        idempotency_key=ctx.idempotency_key,
        emitter_node_id=emitter.emitter_node_id,
        emitter_node_kind=emitter.emitter_node_kind,
        deps=ctx.deps,
        resources=ctx.resources,
    )


def consumer(
    *, subscribe_topics: str | Iterable[str], agent_output_type: Any = Any, name: str | None = None
) -> Callable[[ConsumerFn[OutputT]], ConsumerNode[OutputT]]:
    """Turn a function of a `ConsumerContext` into a node, by default named as the function is.

    Without `agent_output_type`, `ctx.output` is the text or the JSON value that was sent.
    """
    return lambda consume: ConsumerNode(
        consume, subscribe_topics=subscribe_topics, agent_output_type=agent_output_type, name=name
    )

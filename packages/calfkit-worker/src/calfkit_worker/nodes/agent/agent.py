"""An agent, as a user declares it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic

from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings
from typing_extensions import TypeVar

from calfkit_core.budget import Budget, Pricing
from calfkit_core.faults import ErrorReport
from calfkit_core.permissions import PermissionPolicy
from calfkit_core.retry import DEFAULT_RETRY, Retry
from calfkit_worker.contract.triggers import TriggerRecord
from calfkit_worker.lifecycle import HookT
from calfkit_worker.nodes.agent.hooks import Instructions
from calfkit_worker.nodes.agent.loop import AgentLoop
from calfkit_worker.nodes.agent.output.gates import QualityGate
from calfkit_worker.nodes.agent.selectors import Handoff, Messaging
from calfkit_worker.nodes.agent.tool_errors import AgentSeamContext
from calfkit_worker.nodes.agent.toolset import ToolChoice
from calfkit_worker.nodes.consumer import ConsumerContext
from calfkit_worker.nodes.definition import BaseNodeDef, Seams, check_seam
from calfkit_worker.nodes.tool.returns import output_of
from calfkit_worker.user_code import call_user

OutputT = TypeVar("OutputT", default=Any)


class StatelessAgent(BaseNodeDef, Generic[OutputT]):
    """A model with tools and peers. Between runs it keeps only its conversations.

    Args:
        name: Its identity. Clients and peers reach it by this name.
        model_client: A pydantic-ai `Model`, or its `"provider:name"`.
        final_output_type: Any type that pydantic can validate, or pydantic-ai's `output_type`.
        model_settings: pydantic-ai's settings, which override the model's own.
        description: What other agents are told of it, in at most 512 characters.
        subscribe_topics: Public topics on which it also takes work.
        publish_topic: Where its results also go.
        tools: Tool nodes, toolbox nodes, `Tools(...)` and `Toolboxes(...)`.
        peers: `Messaging(...)` and `Handoff(...)`.
        permission: Decides each call to a tool. Default: all are allowed.
        prompt_from: Turns another producer's record into a prompt or a `Start`. `None` skips it.
        ordered: Records with one key run one after another.
        publish_as: Turns a result into the JSON or bytes that are published. `None` skips it.
        history_processors: Functions of `(messages)` or `(ctx, messages)`. They change what the
            model sees, and never what is stored.
        stream_held_text: Send callers the text that a gate, validator or seam may yet reject.
        retry: How to repeat a turn whose failure may pass. With `None`, the run faults at once.
        keep_conversations: Erase each this many seconds after its last turn. Default: never.
    """

    def __init__(
        self,
        name: str,
        *,
        system_prompt: str = "You are a helpful AI assistant.",
        description: str | None = None,
        subscribe_topics: str | Iterable[str] | None = None,
        publish_topic: str | None = None,
        tools: Sequence[ToolChoice] | None = None,
        model_client: Model | str,
        final_output_type: Any = str,
        model_settings: ModelSettings | Mapping[str, Any] | None = None,
        peers: Sequence[Messaging | Handoff] | None = None,
        budget: Budget | None = None,
        pricing: Pricing | None = None,
        gates: Sequence[QualityGate] = (),
        permission: PermissionPolicy | None = None,
        prompt_from: Callable[[TriggerRecord], Any] | None = None,
        ordered: bool = True,
        publish_as: Callable[[ConsumerContext[Any]], Any] | None = None,
        history_processors: Sequence[Callable[..., Any]] | None = None,
        stream_held_text: bool = False,
        retry: Retry | None = DEFAULT_RETRY,
        keep_conversations: float | None = None,
        before_node: Seams = None,
        after_node: Seams = None,
        on_node_error: Seams = None,
        on_callee_error: Seams = None,
        on_tool_error: Seams = None,
    ) -> None:
        super().__init__(name, subscribe_topics, publish_topic, description)
        self._loop = AgentLoop(
            self,
            system_prompt=system_prompt,
            tools=tools or (),
            model=model_client,
            output_type=final_output_type,
            settings=model_settings or {},
            peers=peers or (),
            budget=budget,
            pricing=pricing,
            gates=gates,
            permission=permission,
            prompt_from=prompt_from,
            ordered=ordered,
            publish_as=publish_as,
            history_processors=history_processors or (),
            stream_held_text=stream_held_text,
            keep_conversations=keep_conversations,
            retry=retry,
        )
        self._define(
            self._loop,
            before_node=before_node,
            after_node=after_node,
            on_node_error=on_node_error,
            on_tool_error=on_tool_error,
            on_callee_error=on_callee_error,
        )

    def add_tools(self, *tools: ToolChoice) -> None:
        """Offer more tools, from the next turn on."""
        self._loop.add_tools(tools)

    def instructions(self, function: HookT) -> HookT:
        """Add what `function(ctx)` or `function()` returns to the system prompt, on each turn."""
        self._loop.instructions.append(Instructions(function))
        return function

    def output_validator(self, function: HookT) -> HookT:
        """Run `function(output)` or `function(ctx, output)` on each answer, before the gates.

        It returns the output, or raises `ModelRetry` to have the model answer again.
        """
        self._loop.review.add_validator(function)
        return function

    def on_tool_error(self, seam: HookT) -> HookT:
        """Run `seam(tool_call, ctx, report)` if a call fails. A value is the call's result."""
        return self._add_seam("on_tool_error", seam)

    def _add_seam(self, name: str, seam: HookT) -> HookT:
        if name != "on_tool_error":
            return super()._add_seam(name, seam)

        async def on_callee_error(ctx: AgentSeamContext, report: ErrorReport) -> Any:
            call = ctx.tool_call
            return call and output_of(await call_user(seam, call, ctx, report))

        check_seam(name, seam)
        super()._add_seam("on_callee_error", on_callee_error)
        return seam


Agent = StatelessAgent
"""Another name for `StatelessAgent`."""

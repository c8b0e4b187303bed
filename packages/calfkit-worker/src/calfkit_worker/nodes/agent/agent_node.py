"""What model agents and backend agents share: a conversation, a budget and a directory entry."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic_core import to_json

from calfkit_core.budget import Budget, Pricing, tighter
from calfkit_core.content import transcript
from calfkit_core.content.files import prompt_in, words_of
from calfkit_core.content.history import Cell, cells_of, history_of
from calfkit_core.content.parts import ContentPart, to_parts
from calfkit_core.content.transcript import RawMessage
from calfkit_core.exceptions import DeserializationError
from calfkit_core.formats.wire import ReplyMessage
from calfkit_core.limits import MAX_DESCRIPTION_CHARS, check_flag, check_seconds
from calfkit_core.values import json_text, json_value
from calfkit_worker.contract.context import SeamContext, StepState, ToolCallResult, step_of
from calfkit_worker.contract.node import Definition, Node
from calfkit_worker.contract.triggers import TriggerRecord
from calfkit_worker.nodes.agent.results import results_messages
from calfkit_worker.nodes.agent.tool_errors import AgentSeamContext
from calfkit_worker.nodes.consumer import ConsumerContext, observed
from calfkit_worker.nodes.model.meter import Meter
from calfkit_worker.user_code import accepts, call_user


class AgentNode(Node):
    """A node that clients prompt, and that other agents discover, consult and hand off to."""

    kind = "agent"
    converses = True
    context_type = AgentSeamContext

    def __init__(
        self,
        definition: Definition,
        *,
        budget: Budget | None,
        pricing: Pricing | None,
        model: object,
        prompt_from: Callable[[TriggerRecord], Any] | None,
        ordered: bool,
        publish_as: Callable[[ConsumerContext[Any]], Any] | None,
        stream_held_text: bool,
        keep_conversations: float | None,
    ) -> None:
        super().__init__(definition)
        name, description = self.name, definition.description
        if description is not None and len(description) > MAX_DESCRIPTION_CHARS:
            raise ValueError(
                f"Shorten {name!r}'s description to {MAX_DESCRIPTION_CHARS} characters."
            )
        if prompt_from is not None and not self.public_topics:
            raise ValueError(f"{name!r} has prompt_from=, but no subscribe_topics to read.")
        for what, value, kind in ("budget", budget, Budget), ("pricing", pricing, Pricing):
            if not isinstance(value, kind | None):
                raise TypeError(f"{what}= takes a {kind.__name__}(...), not {value!r:.80}.")
        if not (prompt_from is None or callable(prompt_from)):
            raise TypeError(f"prompt_from= takes a function of a record, not {prompt_from!r:.80}.")
        if publish_as is not None and not accepts(publish_as, 1):
            raise TypeError(f"publish_as= takes a function of (ctx), not {publish_as!r:.80}.")
        if publish_as is not None and self.publish_topic is None:
            raise ValueError(f"{name!r} has publish_as=, but no publish_topic to write to.")
        self._budget = budget
        self._meter = Meter(name, pricing, model)
        self._stream_held_text = stream_held_text
        self.prompt_from = prompt_from
        self.ordered = check_flag("ordered", ordered)
        self.publish_as = publish_as
        self.keep_conversations = check_seconds("keep_conversations", keep_conversations)
        self._meter.check_prices(budget)

    @property
    def checks_answers(self) -> bool:
        """Whether a function of the user's may yet reject or change what the model wrote."""
        return bool(self.seams["after_node"])

    @property
    def output_type(self) -> Any:
        return Any

    def withholds_text(self) -> bool:
        return self.checks_answers and not self._stream_held_text

    def span(self) -> tuple[str, dict[str, str]]:
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": self.name}
        return f"invoke_agent {self.name}", attributes

    def budget_for(self, given: Budget | None) -> Budget:
        return tighter(self._budget, given) or Budget()

    def prepare(self, ctx: SeamContext) -> None:
        if ctx.delivery_kind == "call" and ctx.payload is not None:
            content = prompt_in(ctx.payload) or json_text(ctx.payload)
            ctx.state.message_history.append(transcript.prompt(content, ctx.emitter_node_id))

    def record_output(self, ctx: SeamContext, parts: list[ContentPart]) -> None:
        # What a seam replaced, perhaps to redact it, must not go out in the history either.
        self._unsay(ctx)
        self._say(ctx, transcript.answer(words_of(parts), None))

    def record_fault(self, ctx: SeamContext) -> None:
        if self.withholds_text():  # A seam may have refused an answer that every gate passed.
            self._unsay(ctx)

    def record_results(self, results: list[ToolCallResult]) -> list[RawMessage]:
        try:
            return results_messages(results)
        except (ValueError, TypeError):  # It may be what failed the turn, which must still end.
            unreadable = to_parts("The call ended, but its result cannot be shown.")
            return results_messages([replace(result, parts=unreadable) for result in results])

    async def plain_record(self, ctx: SeamContext, reply: ReplyMessage) -> bytes | None:
        try:
            seen = observed(ctx, reply, self.output_type)
        except DeserializationError:  # A seam gave it, or an agent that took the run over.
            seen = observed(ctx, reply, Any)
        value = await call_user(self.publish_as, seen) if self.publish_as else None
        if value is None or isinstance(value, bytes | bytearray | memoryview):
            return None if value is None else bytes(value)
        return to_json(json_value(value, "What publish_as returned"))

    def _say(self, ctx: SeamContext, *messages: RawMessage) -> list[Cell]:
        cells = [Cell(transcript.signed(message, self.name)) for message in messages]
        ctx.state.message_history.extend(history_of(cells))
        return cells

    def _unsay(self, ctx: SeamContext) -> list[Cell]:
        """Take the messages in which the body gave its output out of the history."""
        answer = step_of(ctx).answer
        kept = (cell for cell in cells_of(ctx.state.message_history) if cell not in answer)
        ctx.state.message_history = history_of(kept)
        return answer

    def _begin_turn(self, step: StepState) -> None:
        self._meter.admit(step)
        step.memo["turn"] = step.memo.get("turn", 0) + 1
        step.flush(may_wait=True)

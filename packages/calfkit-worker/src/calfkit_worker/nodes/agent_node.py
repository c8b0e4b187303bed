"""What model agents and backend agents share: a conversation, a budget and a directory entry."""

from collections.abc import Callable, Iterable
from typing import Any

from calfkit_client import tracing
from calfkit_core import transcript
from calfkit_core.budget import Budget, Pricing, Spend, exhausted, priced, tighter
from calfkit_core.events import Usage
from calfkit_core.exceptions import fault
from calfkit_core.faults import FaultTypes
from calfkit_core.history import Cell, cells_of, history_of
from calfkit_core.limits import MAX_DESCRIPTION_CHARS
from calfkit_core.parts import ContentPart, text_of
from calfkit_core.transcript import RawMessage
from calfkit_core.values import json_text
from calfkit_worker.nodes.context import Scope, SeamContext
from calfkit_worker.nodes.node import BaseNodeDef
from calfkit_worker.nodes.tool_errors import AgentSeamContext
from calfkit_worker.nodes.triggers import TriggerRecord


class AgentNode(BaseNodeDef):
    """A node that clients prompt, and that other agents discover, consult and hand off to."""

    _kind = "agent"
    _context_type = AgentSeamContext

    def __init__(
        self,
        name: str,
        *,
        description: str | None,
        subscribe_topics: str | Iterable[str] | None,
        publish_topic: str | None,
        budget: Budget | None,
        pricing: Pricing | None,
        prompt_from: Callable[[TriggerRecord], Any] | None,
    ) -> None:
        super().__init__(name, subscribe_topics, publish_topic, description)
        if description is not None and len(description) > MAX_DESCRIPTION_CHARS:
            raise ValueError(
                f"Shorten {name!r}'s description to {MAX_DESCRIPTION_CHARS} characters."
            )
        if prompt_from is not None and not self._public_topics():
            raise ValueError(f"{name!r} has prompt_from=, but no subscribe_topics to read.")
        for what, value, kind in ("budget", budget, Budget), ("pricing", pricing, Pricing):
            if not isinstance(value, kind | None):
                raise TypeError(f"{what}= takes a {kind.__name__}(...), not {value!r:.80}.")
        if not (prompt_from is None or callable(prompt_from)):
            raise TypeError(f"prompt_from= takes a function of a record, not {prompt_from!r:.80}.")
        self._budget = budget
        self._pricing = pricing
        self._prompt_from = prompt_from
        self._check_priced(budget)

    def _span(self) -> tuple[str, dict[str, str], tracing.SpanKind]:
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": self.node_id}
        return f"invoke_agent {self.node_id}", attributes, tracing.SpanKind.CONSUMER

    def _budget_for(self, given: Budget | None) -> Budget:
        return tighter(self._budget, given) or Budget()

    def _prepare(self, ctx: SeamContext) -> None:
        if ctx.delivery_kind == "call" and ctx.payload is not None:
            prompt = transcript.prompt(json_text(ctx.payload), ctx.emitter_node_id)
            ctx.state.message_history.append(prompt)

    def _record_output(self, ctx: SeamContext, parts: list[ContentPart]) -> None:
        # What a seam replaced, perhaps to redact it, must not go out in the history either.
        kept = (c for c in cells_of(ctx.state.message_history) if c not in ctx._scope.answer)
        ctx.state.message_history = history_of(kept)
        self._say(ctx, transcript.answer(text_of(parts), None))

    def _say(self, ctx: SeamContext, *messages: RawMessage) -> list[Cell]:
        cells = [Cell(transcript.signed(message, self.node_id)) for message in messages]
        ctx.state.message_history.extend(history_of(cells))
        return cells

    def _begin_turn(self, scope: Scope) -> None:
        budget = self._budget_for(scope.budget)
        self._check_priced(budget)
        if cap := exhausted(budget, scope.spent):
            limit = getattr(budget, cap)
            what = (
                "The run has used its" if scope.call.is_root else "This consult has used its share,"
            )
            raise fault(
                FaultTypes.BUDGET_EXCEEDED,
                f"{what} {cap}={limit:.10g}. Raise it with budget=Budget(...).",
                cap=cap,
                limit=limit,
            )
        scope.memo["turn"] = scope.memo.get("turn", 0) + 1
        scope.spent += Spend(turns=1)
        scope.flush()

    def _spend(self, scope: Scope, usage: Usage | None) -> Usage | None:
        if usage is not None:
            usage = priced(usage, self._pricing)
            scope.spent += Spend(usage=usage)
        return usage

    def _check_priced(self, budget: Budget | None) -> None:
        if budget and budget.max_cost_usd is not None and self._pricing is None:
            raise ValueError(
                f"The budget has max_cost_usd, but {self.node_id!r} does not know its model's "
                "prices. Give it pricing=Pricing(...)."
            )

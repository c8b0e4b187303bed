"""Holds an agent's turns to its run's budget, and adds them to what the run has spent."""

from functools import cached_property

from pydantic_ai.models import Model

from calfkit_core.budget import Budget, Pricing, Spend, exhausted
from calfkit_core.events import Usage
from calfkit_core.exceptions import fault
from calfkit_core.faults import FaultTypes
from calfkit_core.logs import get_logger
from calfkit_turns.cost import Bill, has_list_price
from calfkit_worker.contract.context import StepState

logger = get_logger("worker")


class Meter:
    def __init__(self, agent: str, pricing: Pricing | None, model: object) -> None:
        self._agent, self._pricing, self._model = agent, pricing, model

    def admit(self, step: StepState) -> None:
        """Count one more request to the model, if the budget has room for it."""
        budget = step.budget or Budget()
        self.check_prices(budget)
        if cap := exhausted(budget, step.spent):
            limit = getattr(budget, cap)
            what = (
                "The run has used its" if step.call.is_root else "This consult has used its share,"
            )
            message = f"{what} {cap}={limit:.10g}. Raise it with budget=Budget(...)."
            raise fault(FaultTypes.BUDGET_EXCEEDED, message, cap=cap, limit=limit)
        if budget.max_cost_usd is not None and step.spent.has_unpriced_turns:
            self._check_unpriced(step, budget.max_cost_usd)
        step.spent += Spend(turns=1)

    def price(self, bill: Bill) -> Usage | None:
        return bill.priced(self._pricing)

    def charge(self, step: StepState, bill: Bill) -> Usage | None:
        usage = self.price(bill)
        # A turn that nobody counted was not free.
        step.spent += Spend(usage=usage) if usage else Spend(priced_part_usd=0)
        budget = step.budget or Budget()
        if budget.max_cost_usd is not None and (usage is None or usage.cost_usd is None):
            logger.warning("A turn of %r has no price, so max_cost_usd misses it.", self._agent)
            step.memo.pop("unpriced_before", None)
        if budget.max_tokens is not None and usage is None:
            logger.warning("A turn of %r has no tokens, so max_tokens misses it.", self._agent)
        return usage

    def check_prices(self, budget: Budget | None) -> None:
        if budget and budget.max_cost_usd is not None and not self._knows_prices:
            raise ValueError(
                f"The budget has max_cost_usd, but {self._agent!r} does not know its model's "
                "prices. Give it pricing=Pricing(...)."
            )

    @cached_property
    def _knows_prices(self) -> bool:
        model = self._model
        return bool(self._pricing) or (isinstance(model, Model | str) and has_list_price(model))

    def _check_unpriced(self, step: StepState, limit: float) -> None:
        """Take no turn under a cost cap that can no longer be kept."""
        call = step.call
        came_capped = call.budget is not None and call.budget.max_cost_usd is not None
        if "turn" not in step.memo and not came_capped:
            logger.warning(
                "The max_cost_usd of %r leaves out unpriced turns before the handoff.", self._agent
            )
            step.memo["unpriced_before"] = True
        if "unpriced_before" not in step.memo:
            raise fault(
                FaultTypes.BUDGET_EXCEEDED,
                f"A turn reported no tokens or has no price, so max_cost_usd={limit:.10g} cannot "
                "be kept. Give each agent pricing=, or cap max_turns instead.",
                cap="max_cost_usd",
                limit=limit,
            )

"""What stands between a valid answer and the output: its function, the validators, the gates."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ModelRetry

from calfkit_core.content.parts import explain
from calfkit_core.exceptions import fault
from calfkit_core.faults import FaultTypes
from calfkit_core.limits import MAX_BAD_TURNS
from calfkit_core.values import whole_text
from calfkit_worker.contract.context import SeamContext, StepState, step_of
from calfkit_worker.nodes.agent.hooks import Hook
from calfkit_worker.nodes.agent.output.forms import Candidate
from calfkit_worker.nodes.agent.output.gates import QualityGate, objection
from calfkit_worker.nodes.agent.output.spec import OutputSpec
from calfkit_worker.nodes.agent.selectors import refuse_repeats


class Rejected(Exception):
    """The model must answer again. The text tells it why."""


class Review:
    def __init__(self, spec: OutputSpec, gates: Sequence[QualityGate]) -> None:
        refuse_repeats((gate.name for gate in gates), "gate")
        self._spec = spec
        self._gates = list(gates)
        self._validators: list[Hook] = []

    @property
    def has_checks(self) -> bool:
        """Whether a function of the user's may reject or change an answer."""
        return bool(self._gates or self._validators or self._spec.runs_functions)

    def add_validator(self, function: Callable[..., Any]) -> None:
        self._validators.append(Hook(function, "An output validator", "output"))

    async def output_of(
        self, ctx: SeamContext, candidate: Candidate, call_id: str | None = None
    ) -> Any:
        step, allowed = step_of(ctx), self._allowed(candidate.tool)
        retry = min(self._retries(step, candidate.tool), allowed)
        call = {"tool_name": candidate.tool, "tool_call_id": call_id}
        known = {"retry": retry, "max_retries": allowed, **call}
        try:
            output = await candidate.form.finish(ctx, candidate.value, **known)
            for validator in self._validators:
                output = await validator(ctx, output, **known)
        except (ModelRetry, ValidationError) as error:
            why = whole_text(error.message if isinstance(error, ModelRetry) else explain(error))
            self._count(step, candidate.tool, why, allowed)
            raise Rejected(f"{why}\nAnswer again.") from None
        if (feedback := await objection(self._gates, ctx, output)) is not None:
            raise Rejected(feedback)
        return output

    def count_invalid(self, step: StepState, tool: str | None, why: str) -> None:
        """Without a `max_retries`, only the limit on unusable turns in a row ends these."""
        self._count(step, tool, why, self._spec.max_retries(tool))

    def _allowed(self, tool: str | None) -> int:
        allowed = self._spec.max_retries(tool)
        return MAX_BAD_TURNS - 1 if allowed is None else allowed

    def _key(self, tool: str | None) -> str:
        return "" if tool is None or self._spec.max_retries(tool) is None else tool

    def _retries(self, step: StepState, tool: str | None) -> int:
        return int(step.memo.get("answers", {}).get(self._key(tool), 0))

    def _count(self, step: StepState, tool: str | None, why: str, allowed: int | None) -> None:
        failed = self._retries(step, tool) + 1
        if allowed is not None and failed > allowed:
            message = f"The model gave {failed} answer(s) that were not accepted. The last: {why}"
            raise fault(FaultTypes.AGENT_SELF_RETRY_EXHAUSTED, message)
        step.memo["answers"] = {**step.memo.get("answers", {}), self._key(tool): failed}

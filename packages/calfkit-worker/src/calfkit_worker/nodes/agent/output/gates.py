"""Checks that an agent's answer must pass."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from calfkit_core.events import GateEvent, TurnEnd
from calfkit_core.exceptions import fault
from calfkit_core.faults import FaultTypes
from calfkit_core.formats.run_events import DISCARDED
from calfkit_core.limits import check_count
from calfkit_core.values import json_value
from calfkit_worker.contract.context import SeamContext, step_of
from calfkit_worker.user_code import accepts, call_user


@dataclass(frozen=True)
class GateResult:
    """A gate's verdict. On a failure the model is told `feedback`, or else the `reasons`."""

    passed: bool
    score: float | None = None
    reasons: Sequence[str] = ()
    feedback: str | None = None

    def __post_init__(self) -> None:
        if self.passed not in (True, False):  # A forgotten `await`, or "no", would be true.
            raise TypeError(f"GateResult's passed is True or False, not {self.passed!r:.40}.")
        reasons = [self.reasons] if isinstance(self.reasons, str) else self.reasons
        object.__setattr__(self, "reasons", tuple(map(str, reasons)))


@dataclass(frozen=True)
class QualityGate:
    """Runs `evaluate(ctx, output)` on each answer. `max_attempts` failures end the run."""

    name: str
    evaluate: Callable[[Any, Any], GateResult | Awaitable[GateResult]]
    max_attempts: int = 3

    def __post_init__(self) -> None:
        check_count("max_attempts", self.max_attempts)
        if not (isinstance(self.name, str) and self.name.strip()):
            raise ValueError(f"A gate needs a name, not {self.name!r:.80}.")
        if not accepts(self.evaluate, 2):
            raise TypeError(f"The gate {self.name!r} needs a function of (ctx, output).")


async def objection(gates: Sequence[QualityGate], ctx: SeamContext, output: Any) -> str | None:
    """Return what to tell the model about the first gate that fails, if one does."""
    step = step_of(ctx)
    for gate in gates:
        failures = step.memo.get("gates", {})
        attempt = failures.get(gate.name, 0) + 1
        step.progress(GateEvent(gate.name, "started", attempt))
        result = await call_user(gate.evaluate, ctx, output)
        if not isinstance(result, GateResult):
            raise TypeError(f"The gate {gate.name!r} returned {result!r:.40}, not a GateResult.")
        score = None if result.score is None else float(result.score)
        verdict = attempt, score, tuple(json_value(result.reasons))
        step.progress(GateEvent(gate.name, "passed" if result.passed else "failed", *verdict))
        if result.passed:
            continue
        why = result.feedback or "; ".join(result.reasons) or "It gave no reason."
        if attempt >= gate.max_attempts:
            step.progress(GateEvent(gate.name, "escalated", *verdict))
            step.progress(TurnEnd(stop_reason=DISCARDED), held=True)
            raise fault(
                FaultTypes.GATE_ESCALATED,
                f"The answer failed the gate {gate.name!r} {attempt} times. {why}",
                **json_value({"gate": gate.name, "score": score, "reasons": result.reasons}),
                attempts=attempt,
            )
        step.memo["gates"] = {**failures, gate.name: attempt}
        return f"Your answer did not pass the check {gate.name!r}. {why}\nAnswer again."
    return None

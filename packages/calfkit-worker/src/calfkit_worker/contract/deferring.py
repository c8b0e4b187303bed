"""What a node does to leave its call for someone else to answer."""

from calfkit_core.exceptions import fault
from calfkit_core.faults import FaultTypes
from calfkit_core.formats.tokens import Claim, claim_for, sign
from calfkit_core.formats.wire import Deferral
from calfkit_worker.contract.context import StepState


def token_of(step: StepState) -> str:
    token = sign(_claim_of(step), step.services.token_secret())
    step.has_token = True
    return token


def deferral_of(step: StepState, until: float | None, *, is_retried: bool) -> Deferral:
    """`is_retried` says that an earlier try may have handed the token out."""
    if not (step.has_token or is_retried or step.repeated or step.call.attempt):
        raise fault(
            FaultTypes.DELIVERY_REJECTED,
            f"{step.node!r} raised CallDeferred, but nobody could answer. First give "
            "ctx.completion_token to whoever will call client.complete().",
        )
    return Deferral(call_id=_claim_of(step).call_id, attempt=step.call.attempt, until=until)


def _claim_of(step: StepState) -> Claim:
    if claim := claim_for(step.call, step.node):
        return claim
    raise fault(
        FaultTypes.DELIVERY_REJECTED,
        f"{step.node!r} can defer only a call that a node waits for. Call it from an agent, or "
        "with a Call from a custom node.",
    )

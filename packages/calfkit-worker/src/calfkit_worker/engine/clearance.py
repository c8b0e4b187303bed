"""Asks a permission policy about a call, without ever waiting for a person.

When the policy reaches `Interactive`, the call is parked. Once the person has decided, the policy
runs again from its start, and `Interactive` gives that decision at once.
"""

from collections.abc import Sequence
from dataclasses import replace

from calfkit_core.events import Allow, Deny, PermissionRequest
from calfkit_core.ids import derive_id
from calfkit_core.parts import adapter_for
from calfkit_core.permissions import PermissionPolicy, approvals_through, decide
from calfkit_core.values import json_value
from calfkit_core.wire import Decision, ToolCallRef
from calfkit_worker.engine.entries import Parked


class _MustWait(BaseException):
    """Not an `Exception`, so that it passes through a policy's own handlers."""

    def __init__(self, parked: Parked) -> None:
        self.parked = parked


async def clear(
    policy: PermissionPolicy | None,
    call_id: str,
    call: ToolCallRef,
    decisions: Sequence[Decision],
    now: float,
) -> Allow | Deny | Parked:
    unread = list(decisions)
    approval_id = derive_id(call_id, "approval", len(decisions))

    async def ask(request: PermissionRequest, timeout: float | None) -> Allow | Deny:
        if unread:
            return unread.pop(0).verdict
        shown = json_value(replace(request, id=approval_id), "A permission request")
        raise _MustWait(
            Parked(
                request=adapter_for(PermissionRequest).validate_python(shown),
                expires=timeout and now + timeout,
                decisions=list(decisions),
            )
        )

    verdict: Allow | Deny = Allow()
    if policy is not None:
        detail = {"args": json_value(call.args), "tool_call_id": call.tool_call_id}
        try:
            with approvals_through(ask):
                verdict = await decide(
                    policy, PermissionRequest(approval_id, call.name, (), detail)
                )
        except _MustWait as wait:
            return wait.parked
    # A person's refusal stands even if the policy has changed since, and no longer asks.
    return next((decision.deny for decision in unread if decision.deny), verdict)

"""Asks a permission policy about a call, without ever waiting for a person.

When the policy reaches `Interactive`, the call is parked. Once the person has decided, the policy
runs again from its start, and `Interactive` gives that decision at once.
"""

from collections.abc import Sequence
from typing import Any

from calfkit_core.content.parts import adapter_for
from calfkit_core.events import Allow, Deny, PermissionRequest
from calfkit_core.formats.wire import Decision, ToolCallRef
from calfkit_core.ids import derive_id
from calfkit_core.permissions import Interactive, PermissionPolicy, approvals_through, decide
from calfkit_core.values import json_value
from calfkit_worker.contract.actions import Request
from calfkit_worker.contract.node import Node
from calfkit_worker.engine.entries import Parked


class _MustWait(BaseException):
    """Not an `Exception`, so that it passes through a policy's own handlers."""


async def check(
    node: Node, call_id: str, request: Request, decisions: Sequence[Decision], now: float
) -> Allow | Deny | Parked:
    """`decisions` are what people have said of this call so far."""
    if not (request.tool and request.tool_call):
        return Allow()
    if decisions and decisions[-1].allow and not node.may_call(request):
        return Deny("The agent no longer has this tool.")
    verdict = await _ask_policy(node.permission, call_id, request.tool_call, decisions, now)
    if request.needs_approval and isinstance(verdict, Allow):
        # One person's word is enough, but no policy can stand in for it or overrule it.
        if decisions:
            return decisions[-1].verdict
        return await _ask_policy(Interactive(), call_id, request.tool_call, decisions, now)
    return verdict


async def _ask_policy(
    policy: PermissionPolicy | None,
    call_id: str,
    call: ToolCallRef,
    decisions: Sequence[Decision],
    now: float,
) -> Allow | Deny | Parked:
    if policy is None and not decisions:
        return Allow()
    unread = list(decisions)
    approval_id = derive_id(call_id, "approval", len(decisions))
    parked: list[Parked] = []

    def facts() -> dict[str, Any]:
        return {"args": json_value(call.shown_args), "tool_call_id": call.tool_call_id}

    async def ask(request: PermissionRequest, timeout: float | None) -> Allow | Deny:
        if unread:
            return unread.pop(0).verdict
        # A policy may add to what the person sees, but the call is shown as it will be made.
        shown = PermissionRequest(approval_id, call.name, request.options, request.detail | facts())
        stored = json_value(shown, "A permission request")
        parked.append(
            Parked(
                request=adapter_for(PermissionRequest).validate_python(stored),
                expires=timeout and now + timeout,
                decisions=list(decisions),
            )
        )
        raise _MustWait

    verdict: Allow | Deny = Allow()
    if policy is not None:
        try:
            with approvals_through(ask):
                request = PermissionRequest(approval_id, call.name, (), facts())
                verdict = await decide(policy, request)
        except* _MustWait:
            pass
    if parked:  # Even if the policy caught the exception, and went on to allow the call.
        return parked[0]
    # A person's refusal stands even if the policy has changed since, and no longer asks.
    return next((decision.deny for decision in unread if decision.deny), verdict)

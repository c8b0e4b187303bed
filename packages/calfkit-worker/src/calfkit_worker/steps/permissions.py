"""Asks a permission policy about a call, without ever waiting for a person.

When the policy reaches `Interactive`, the call is parked. Once the person has decided, the policy
runs again from its start, and `Interactive` gives that decision at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from calfkit_core.content.parts import adapter_for
from calfkit_core.events import Allow, Deny, PermissionRequest
from calfkit_core.formats.wire import Decision, ToolCallRef
from calfkit_core.ids import derive_id
from calfkit_core.permissions import Interactive, PermissionPolicy, approvals_through, decide
from calfkit_core.values import json_text, json_value, same_json
from calfkit_worker.contract.actions import Request
from calfkit_worker.contract.context import SeamContext, StepServices
from calfkit_worker.contract.node import Node
from calfkit_worker.engine.entries import Edit, Parked

_FACTS = ("args", "tool_call_id")


class _MustWait(BaseException):
    """Not an `Exception`, so that it passes through a policy's own handlers."""


@dataclass(frozen=True)
class Said:
    """What people have said of a call, with the arguments that it now has."""

    decisions: tuple[Decision, ...] = ()
    edit: Edit | None = None

    @property
    def verdict(self) -> Allow | Deny | None:
        """The last word, if anyone has spoken."""
        if self.decisions:
            return self.decisions[-1].verdict
        return Allow() if self.edit else None

    @property
    def is_allowed(self) -> bool:
        return isinstance(self.verdict, Allow)

    @property
    def asked(self) -> int:
        return len(self.decisions) + (self.edit.asked if self.edit else 0)


async def hear(
    node: Node, request: Request, parked: Parked, decision: Decision, services: StepServices
) -> tuple[Said, Request | None] | Deny:
    """Add a decision to those before it. If it is an edit, give the call as it now is, too."""
    said = Said((*parked.decisions, decision.model_copy(update={"args": None})), parked.edit)
    if decision.args is None or decision.deny or not (call := request.tool_call):
        return said, None
    try:
        args = await node.read_edit(call, decision.args, services)
    except ValueError as error:
        return Deny(
            f"The person who approved it changed its arguments to {json_text(decision.args)}, "
            f"which are not valid: {str(error)[:1000]}"
        )
    if same_json(args, call.shown_args):
        return said, None
    call = call.model_copy(update={"args": args, "read_as": None, "checked": True})
    edit = Edit(question=_question(parked.request), asked=said.asked)
    return Said(edit=edit), request.model_copy(update={"tool_call": call, "edited": True})


async def check(
    node: Node,
    call_id: str,
    request: Request,
    said: Said,
    now: float,
    context: Callable[[], SeamContext],
) -> Allow | Deny | Parked:
    if not (request.tool and request.tool_call) or not (
        node.permission is not None or request.needs_approval or said.asked
    ):
        return Allow()
    if said.is_allowed and not node.may_call(request):
        return Deny("The agent no longer has this tool.")
    inquiry = _Inquiry(call_id, request.tool_call, said, now, context)
    verdict = await inquiry.put_to(node.permission)
    if request.needs_approval and isinstance(verdict, Allow):
        # One person's word is enough, but no policy can stand in for it or overrule it.
        return said.verdict or await inquiry.put_to(Interactive())
    return verdict


class _Inquiry:
    def __init__(
        self,
        call_id: str,
        call: ToolCallRef,
        said: Said,
        now: float,
        context: Callable[[], SeamContext],
    ) -> None:
        self._id = derive_id(call_id, "approval", said.asked)
        self._call = call
        self._said = said
        self._now = now
        self._context = context
        self._unread = list(said.decisions)
        self._unread_edit = said.edit
        self._parked: Parked | None = None

    async def put_to(self, policy: PermissionPolicy | None) -> Allow | Deny | Parked:
        verdict: Allow | Deny = Allow()
        if policy is not None:
            try:
                with approvals_through(self._ask, self._context):
                    request = PermissionRequest(self._id, self._call.name, (), self._facts())
                    verdict = await decide(policy, request)
            except* _MustWait:
                pass
        if self._parked:  # Even if the policy caught the exception, and went on to allow the call.
            return self._parked
        # A person's refusal stands even if the policy has changed since, and no longer asks.
        return next((decision.deny for decision in self._unread if decision.deny), verdict)

    def _facts(self) -> dict[str, Any]:
        return {"args": json_value(self._call.shown_args), "tool_call_id": self._call.tool_call_id}

    async def _ask(self, request: PermissionRequest, timeout: float | None) -> Allow | Deny:
        # An edit may lead the policy to ask someone else, for whom the editor does not speak.
        if self._unread_edit and same_json(self._unread_edit.question, _question(request)):
            self._unread_edit = None
            return Allow()
        if self._unread:
            return self._unread.pop(0).verdict
        # A policy may add to what the person sees, but the call is shown as it will be made.
        detail = request.detail | self._facts()
        shown = replace(request, id=self._id, tool=self._call.name, detail=detail)
        stored = json_value(shown, "A permission request")
        self._parked = self._parked or Parked(
            request=adapter_for(PermissionRequest).validate_python(stored),
            expires=timeout and self._now + timeout,
            decisions=list(self._said.decisions),
            edit=self._said.edit,
            requested_at=self._now,
        )
        raise _MustWait


def _question(request: PermissionRequest) -> dict[str, Any]:
    added = {name: value for name, value in request.detail.items() if name not in _FACTS}
    question: dict[str, Any] = json_value(added, "A permission request")
    return question

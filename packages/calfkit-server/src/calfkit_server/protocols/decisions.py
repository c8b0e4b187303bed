"""How the protocols put an approval to an operator, and what they take as the answer."""

import json
from typing import Any

from pydantic import Field, StrictBool, ValidationError

from calfkit_core.content.parts import explain
from calfkit_core.events import Allow, Deny
from calfkit_server.errors import Refusal, not_found
from calfkit_server.service.access import Access
from calfkit_server.service.approvals import AlreadySettled, Settled
from calfkit_server.service.run import Run
from calfkit_server.service.views import Approval
from calfkit_server.web.requests import Body


class Verdict(Body):
    """An operator's answer. A misspelt edit is refused, or the call would run as it was."""

    approved: StrictBool
    reason: str | None = None
    edited_args: dict[str, Any] | None = Field(default=None, alias="editedArgs")

    @classmethod
    def read(cls, given: object) -> "Verdict":
        try:
            verdict = cls.model_validate(given)
        except ValidationError as error:
            problem = explain(error)
        else:
            if not (verdict.approved and verdict.reason):
                return verdict
            problem = "Only a denial has a reason. To set a condition, edit the arguments"
        raise Refusal(422, "invalid", f"Nothing was decided. {problem:.500}.")

    def repeats(self, first: Settled) -> bool:
        if (first.decision == "allow") != self.approved:
            return False
        if self.approved and self.edited_args is not None:
            return first.has_args(self.edited_args)
        return not first.is_edited


def question(approval: Approval) -> str:
    args = json.dumps(approval.args, ensure_ascii=False)
    return f"May {approval.agent} call {approval.tool} with {args}?"


def facts(approval: Approval) -> dict[str, Any]:
    return approval.model_dump(mode="json", include={"id", "agent", "tool", "args", "detail"})


def answer_schema(approval: Approval) -> dict[str, Any]:
    """A client offers to edit the arguments if this names them."""
    fields = {
        "approved": {"type": "boolean"},
        "reason": {"type": "string", "description": "Why not. The model is told."},
    }
    if approval.is_editable:
        fields["editedArgs"] = {"type": "object", "description": "Replaces all the arguments."}
    return {"type": "object", "properties": fields, "required": ["approved"]}


async def settle(access: Access, run: Run, approval_id: str, verdict: Verdict) -> None:
    """Decide one of a run's approvals. It is no error to give the same answer again."""
    found = await access.approval(approval_id)
    if isinstance(found, Approval) and found.run != run.id:
        raise not_found("approval", approval_id)
    try:
        if verdict.approved:
            await access.resolve(approval_id, Allow(), verdict.edited_args)
        else:
            await access.resolve(approval_id, Deny(verdict.reason))
    except AlreadySettled as late:
        if not verdict.repeats(late.first):
            raise

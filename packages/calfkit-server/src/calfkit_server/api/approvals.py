"""Listing and settling the calls that wait for a person. It is all for operators."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import JSONResponse

from calfkit_core.events import Allow, Deny
from calfkit_server.errors import Refusal
from calfkit_server.service.approvals import AlreadySettled, Settled
from calfkit_server.service.views import Approval, View
from calfkit_server.web.guard import OperatorDep
from calfkit_server.web.replies import ErrorReply, error_of
from calfkit_server.web.requests import Body

router = APIRouter(tags=["approvals"])


class Approvals(View):
    approvals: list[Approval]
    total: int = Field(description="How many wait, whatever the limit.")


class Standing(View):
    """One of the two is set."""

    pending: Approval | None = None
    settled: Settled | None = None


class Verdict(Body):
    decision: Literal["allow", "deny"]
    reason: str | None = Field(default=None, description="With `deny`. The model is told it.")
    args: dict[str, Any] | None = Field(default=None, description="With `allow`, all of them.")


class TooLate(ErrorReply):
    settled: Settled


@router.get("/approvals")
async def list_approvals(
    access: OperatorDep, limit: Annotated[int | None, Query(ge=1)] = None
) -> Approvals:
    """The calls that wait for a decision, oldest first."""
    approvals = await access.approvals(limit)
    return Approvals(approvals=approvals, total=len(access.hub.approvals.pending()))


@router.get("/approvals/{id}")
async def get_approval(access: OperatorDep, id: str) -> Standing:
    """An approval that waits, or the decision on one that was settled lately."""
    found = await access.approval(id)
    return Standing(settled=found) if isinstance(found, Settled) else Standing(pending=found)


@router.post(
    "/approvals/{id}",
    response_model=Settled,
    responses={409: {"model": TooLate, "description": "Another decision came first."}},
)
async def resolve_approval(access: OperatorDep, id: str, body: Verdict) -> Settled | JSONResponse:
    """Allow or deny a call. Your login is recorded as who decided."""
    if body.decision == "allow" and body.reason:
        raise Refusal(422, "invalid", "Only a denial has a reason.")
    decision = Allow() if body.decision == "allow" else Deny(body.reason)
    try:
        return await access.resolve(id, decision, body.args)
    except AlreadySettled as late:
        reply = TooLate(error=error_of(late).error, settled=late.first)
        return JSONResponse(reply.model_dump(mode="json"), late.status)

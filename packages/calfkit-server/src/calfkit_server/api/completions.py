"""Answering a call that its tool has deferred."""

from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from calfkit_core.exceptions import NodeFaultError
from calfkit_server.errors import checking_input
from calfkit_server.web.guard import AccessDep
from calfkit_server.web.requests import Body

router = APIRouter(tags=["completions"])


class Fault(Body):
    type: str = Field(description="A dotted code of your own, such as `legal.declined`.")
    message: str = ""


class Completion(Body):
    token: str = Field(description="The tool's `ctx.completion_token`.")
    result: Any = None
    fault: Fault | None = None


@router.post("/completions", status_code=202, response_class=Response)
async def complete_call(access: AccessDep, body: Completion) -> None:
    """Give a deferred call its result or its fault. Only the first answer counts."""
    with checking_input():
        fault = NodeFaultError(body.fault.type, message=body.fault.message) if body.fault else None
    await access.complete(body.token, body.result, fault)

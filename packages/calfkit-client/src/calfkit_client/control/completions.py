"""Answering a call that its tool has deferred."""

from typing import Any

from calfkit_client.broker.pieces import send_value
from calfkit_client.connection import Connection
from calfkit_core.content.files import output_with_files
from calfkit_core.content.parts import to_parts
from calfkit_core.exceptions import InvalidTokenError, NodeFaultError
from calfkit_core.faults import ErrorReport, sendable
from calfkit_core.formats.tokens import Claim, is_well_formed
from calfkit_core.formats.wire import ReplyMessage


async def complete(
    connection: Connection, token: str, result: Any, fault: NodeFaultError | None
) -> None:
    if not isinstance(fault, NodeFaultError | None):
        raise TypeError(f"fault is a NodeFaultError('your.code'), not {type(fault).__name__}.")
    if isinstance(result, BaseException):
        raise TypeError("An exception is no result. To fail the call, give fault=NodeFaultError.")
    if fault and result is not None:
        raise ValueError("Give complete() a result or fault=, and not both.")
    parts = to_parts(output_with_files(result), "The result")
    claim = await _claim_of(connection, token)
    reply = ReplyMessage(
        correlation_id=claim.correlation_id,
        frame_id=claim.frame_id,
        call_id=claim.call_id,
        emitter_node_id=claim.tool,
        emitter_node_kind="tool",
        parts=parts,
        report=_from_the_tool(fault.report, claim) if fault else None,
        completes=True,
    )
    key, value = claim.correlation_id.encode(), reply.encode_checked()
    await send_value(connection.transport, claim.topic, key, value, partition=claim.partition)


async def _claim_of(connection: Connection, token: object) -> Claim:
    """No error quotes the token, which is a secret."""
    connection.token_keys.check_open()
    if not (isinstance(token, str) and is_well_formed(token := token.strip())):
        raise InvalidTokenError(
            "This is not a completion token. Give all of a tool's ctx.completion_token, as it was."
        )
    if claim := await connection.token_keys.claim_of(token):
        return claim
    raise InvalidTokenError(
        "No tool of this mesh gave out this completion token. Either it has been altered, or it "
        "belongs to another cluster or namespace."
    )


def _from_the_tool(report: ErrorReport, claim: Claim) -> ErrorReport:
    origin = {"origin_node_id": claim.tool, "origin_frame_id": claim.call_id}
    return sendable(report if report.origin_node_id else report.model_copy(update=origin))

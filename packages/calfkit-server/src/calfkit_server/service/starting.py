"""Starts and resumes runs so that a request which is made twice, at any server, runs once."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from calfkit_client.index.history import RunHistory
from calfkit_client.runs.catalog import next_attempt, send_resume
from calfkit_client.runs.gateway import dispatch
from calfkit_core.exceptions import MeshUnavailableError
from calfkit_core.formats.rows import Receipt
from calfkit_core.formats.topics import agent_input
from calfkit_core.formats.wire import CallMessage
from calfkit_core.limits import CLOCK_SKEW
from calfkit_server.errors import OUTAGES, Refusal, not_found
from calfkit_server.limits import BROKER_PATIENCE
from calfkit_server.service.hub import Hub
from calfkit_server.service.reports import Trail

_TIME_TO_SEND = 6 * BROKER_PATIENCE


async def start_new(hub: Hub, agent: str, call: CallMessage) -> Trail:
    """Start a run under an id that nobody has seen, and that a retry would not have."""
    position = await hub.spool.position()
    if not await hub.is_online(agent):
        raise not_found("agent", agent)
    receipt = _receipt_of(hub, agent, call)
    try:
        await _send(hub, agent, call, receipt)
    except (MeshUnavailableError, TimeoutError):
        # A 503 would be retried, as another run.
        raise Refusal(
            424,
            "start_uncertain",
            "The broker was lost while the run was sent, so it may or may not run. To be sure of "
            f"one run, send the request again with the id {call.correlation_id!r}.",
        ) from None
    return replace(Trail.sent(call.correlation_id, receipt, receipt.at), position=position)


async def start_once(hub: Hub, agent: str, call: CallMessage) -> Trail | None:
    """Start a run under its caller's id. Return `None` if that has been done already."""
    run, own = call.correlation_id, _receipt_of(hub, agent, call)
    position = await hub.spool.position()
    if not await hub.is_online(agent) and not await hub.receipts.of(run):
        raise not_found("agent", agent)
    receipts = await hub.receipts.claim(run, own) or [own]
    first = receipts[0]
    if (first.agent, first.digest) != (agent, call.digest):
        message = "This id was used for another request, so nothing was started. Give a new one."
        raise Refusal(409, "id_in_use", message)
    if any(receipt.is_sent for receipt in receipts):
        return None
    is_first = first.start_id == own.start_id
    # A server may have died between its send and its receipt, longer ago than a worker remembers.
    history = None if is_first else await hub.history(run, agent)
    # The index also has the run of an earlier use of the id, whose receipts have gone.
    if history and history.last.timing.latest > first.at - CLOCK_SKEW:
        return None
    # To a worker, it is then the very start that an earlier request may have sent.
    await _send(hub, agent, call.model_copy(update={"start_id": first.start_id}), first)
    return replace(Trail.sent(run, first, first.at), position=position if is_first else None)


async def resume(hub: Hub, failed: RunHistory) -> Trail:
    run, attempt = failed.last.correlation_id, next_attempt(failed)
    async with asyncio.timeout(BROKER_PATIENCE):
        start_id = (await send_resume(hub.connection, failed)).start_id
    receipt = Receipt(
        agent=failed.start.agent,
        conversation=failed.start.conversation,
        start_id=start_id or "",
        at=hub.connection.transport.now(),
        is_sent=True,
        attempt=attempt,
    )
    await hub.receipts.write(run, receipt)
    return Trail.sent(run, receipt, failed.start.at)


def _receipt_of(hub: Hub, agent: str, call: CallMessage) -> Receipt:
    return Receipt(
        agent=agent,
        conversation=call.turn_of,
        start_id=call.start_id or "",
        digest=call.digest,
        at=hub.connection.transport.now(),
        is_sent=False,
    )


async def _send(hub: Hub, agent: str, call: CallMessage, receipt: Receipt) -> None:
    connection = hub.connection
    async with asyncio.timeout(_TIME_TO_SEND):
        send = connection.dispatcher.send_unfollowed
        await dispatch(connection, agent_input(agent), agent, call, send)
    with suppress(*OUTAGES):  # The run is under way, and the index will have it.
        await hub.receipts.write(call.correlation_id, receipt.model_copy(update={"is_sent": True}))

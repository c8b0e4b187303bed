"""The small shop that `ck demo --console` serves. Its orders are made up."""

import asyncio
from collections import Counter
from typing import Any

from calfkit_cli.demo import lines
from calfkit_core.budget import Pricing
from calfkit_core.permissions import Interactive, ToolAllowlist
from calfkit_core.retry import Retry
from calfkit_worker.nodes.agent.agent import Agent
from calfkit_worker.nodes.agent.selectors import Handoff, Messaging
from calfkit_worker.nodes.consumer import ConsumerContext, consumer
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.nodes.schedule import Schedule
from calfkit_worker.nodes.tool.context import ToolContext
from calfkit_worker.nodes.tool.tool import agent_tool

TICKETS = "tickets"
NOT_SERVED = "warehouse"

_LARGE = Pricing(input_per_million=3, output_per_million=15)
_SMALL = Pricing(input_per_million=0.25, output_per_million=1.25)
_GOODS = [("Kettle", 49.0), ("Desk lamp", 34.5), ("Cast-iron pan", 62.0), ("Coffee mill", 79.9)]
_tries: Counter[tuple[str, str]] = Counter()


def _is_first_try(what: str, run: str) -> bool:
    _tries[what, run] += 1
    return _tries[what, run] == 1


@agent_tool
async def lookup_order(order_id: str) -> dict[str, Any]:
    """Find what an order holds, and what was paid for it."""
    await asyncio.sleep(0.08)
    item, paid = _GOODS[sum(order_id.encode()) % len(_GOODS)]
    return {"order": order_id, "item": item, "paid": paid}


@agent_tool
async def issue_refund(order_id: str, amount: float) -> str:
    """Pay an amount back to the customer."""
    await asyncio.sleep(0.3)
    return f"Refunded ${amount:.2f} for order {order_id}."


@agent_tool(retry=Retry(attempts=3, first_delay=0.8))
async def track_parcel(ctx: ToolContext, order_id: str) -> str:
    """Ask the carrier where a parcel is."""
    await asyncio.sleep(0.2)
    if _is_first_try("track", ctx.correlation_id):
        raise TimeoutError("The carrier did not answer in time.")
    return "It left the Leeds depot this morning, and arrives tomorrow."


@agent_tool
async def book_pickup(ctx: ToolContext, order_id: str) -> str:
    """Have a courier fetch a return."""
    await asyncio.sleep(0.25)
    if _is_first_try("pickup", ctx.correlation_id):
        raise ConnectionError("The courier's booking service is down for maintenance.")
    return "A courier comes on Thursday between 9 and 12."


@agent_tool
async def find_invoice(order_id: str) -> str:
    """Find the payments that were taken for an order."""
    await asyncio.sleep(0.15)
    return "One payment, and one hold that lapses in three days."


@consumer(subscribe_topics="tickets.sorted")
async def archive(ctx: ConsumerContext[str]) -> None:
    """File each sorted ticket."""
    if "urgent" in (ctx.output or "") and _is_first_try("archive", ctx.correlation_id):
        raise PermissionError("The archive is read-only during its backup.")


def nodes() -> list[BaseNodeDef]:
    tools: list[BaseNodeDef] = [lookup_order, issue_refund, track_parcel, book_pickup]
    freely = {tool.node_id for tool in tools if tool is not issue_refund}
    desk = Agent(
        "desk",
        description="Answers customers. Ask for a refund, a pickup, a parcel or an invoice.",
        model_client=lines.model(lines.desk),
        pricing=_LARGE,
        tools=tools,
        peers=[Messaging("billing", NOT_SERVED), Handoff("complaints")],
        permission=ToolAllowlist(freely, fallback=Interactive()),
    )
    billing = Agent(
        "billing",
        description="Explains invoices and payments.",
        model_client=lines.model(lines.billing),
        pricing=_SMALL,
        tools=[find_invoice],
    )
    complaints = Agent(
        "complaints",
        description="Takes over when a customer is unhappy.",
        model_client=lines.model(lines.complaints),
        pricing=_LARGE,
    )
    triage = Agent(
        "triage",
        description="Sorts the tickets that arrive on a topic.",
        model_client=lines.model(lines.triage),
        pricing=_SMALL,
        subscribe_topics=TICKETS,
        prompt_from=lambda record: record.json()["text"],
        publish_topic="tickets.sorted",
    )
    watch = Schedule("payment-watch", agent="billing", prompt="Check order A-1042.", every=20)
    return [desk, billing, complaints, triage, watch, archive, find_invoice, *tools]

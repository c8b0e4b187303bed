"""A support desk: `triage` consults `billing`, and hands a refund over to `refunds`.

    ck dev run support_desk.py:nodes     # then, in another terminal: ck dev chat triage
    python support_desk.py "I was charged twice for order A-1001."

Both need OPENAI_API_KEY, or another model and its key, such as
SUPPORT_MODEL=anthropic:claude-sonnet-5-5. The second serves the nodes in memory, with no broker.
"""

import asyncio
import os
import sqlite3
import sys
from collections.abc import AsyncIterator

from pydantic_ai import ModelRetry
from pydantic_ai.models import Model

from calfkit import (
    BaseNodeDef,
    Handoff,
    HandoffEvent,
    Messaging,
    ResourceSetupContext,
    StatelessAgent,
    ToolCallEvent,
    ToolContext,
    agent_tool,
)
from calfkit.testing import MemoryMesh

CHARGES = {
    "A-1001": {"ch_1": 4900, "ch_2": 4900},
    "A-1002": {"ch_3": 1250},
}


@agent_tool
def list_charges(order: str) -> dict[str, int]:
    """List an order's charges, as amounts in cents by charge id.

    Args:
        order: The order's number, such as A-1234.
    """
    if (charges := CHARGES.get(order.strip().upper())) is None:
        raise ModelRetry("There is no such order. Ask the customer to check its number.")
    return charges


@agent_tool(timeout=30)
async def refund(ctx: ToolContext, order: str, charge: str) -> str:
    """Pay one charge of an order back in full."""
    if (cents := list_charges(order).get(charge)) is None:
        raise ModelRetry("That order has no such charge.")
    ledger: sqlite3.Connection = ctx.resources["ledger"]
    with ledger:
        row = charge, ctx.idempotency_key, cents
        ledger.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", row)
    # A crash can deliver a call again. The key tells that apart from a second request.
    [key] = ledger.execute("SELECT key FROM refunds WHERE charge = ?", [charge]).fetchone()
    if key != ctx.idempotency_key:
        raise ModelRetry("That charge has already been refunded.")
    return f"Refunded ${cents / 100:.2f}."


@refund.resource("ledger")
async def open_ledger(ctx: ResourceSetupContext) -> AsyncIterator[sqlite3.Connection]:
    """Stands in for a payment provider. Set SUPPORT_LEDGER to a file to outlast a restart."""
    ledger = sqlite3.connect(os.environ.get("SUPPORT_LEDGER", ":memory:"))
    ledger.execute("CREATE TABLE IF NOT EXISTS refunds (charge PRIMARY KEY, key, cents)")
    yield ledger
    ledger.close()


def build(model: Model | str) -> list[BaseNodeDef]:
    triage = StatelessAgent(
        "triage",
        description="Greets customers, and finds out what they need.",
        system_prompt=(
            "You answer a shop's customers. Ask billing about charges. If money is owed, hand "
            "over to refunds."
        ),
        model_client=model,
        peers=[Messaging("billing"), Handoff("refunds")],
    )
    billing = StatelessAgent(
        "billing",
        description="Knows what each order was charged.",
        system_prompt="Answer from the records, and give the ids of the charges.",
        model_client=model,
        tools=[list_charges],
    )
    refunds = StatelessAgent(
        "refunds",
        description="Pays back a charge that was made in error.",
        system_prompt="Refund only what was charged in error. Tell the customer what you did.",
        model_client=model,
        tools=[list_charges, refund],
    )
    return [triage, billing, refunds, list_charges, refund]


nodes = build(os.environ.get("SUPPORT_MODEL", "openai:gpt-6.1-sol"))


async def main(question: str) -> None:
    async with MemoryMesh(*nodes) as client:
        handle = await client.agent("triage").start(question)
        async for event in handle.stream():
            match event:
                case ToolCallEvent():
                    print(f"{event.emitter} calls {event.name!r} with {event.args!r}")
                case HandoffEvent():
                    print(f"{event.emitter} hands over to {event.target}")
        result = await handle.result()
        print(f"{result.emitter_node_id}: {result.output}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))

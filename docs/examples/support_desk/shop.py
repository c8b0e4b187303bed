"""The shop's orders and refunds, as tools. A SQLite file stands in for its payment provider."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from pydantic_ai import ModelRetry

from calfkit import ToolContext, agent_tool


@dataclass(frozen=True)
class Order:
    item: str
    dollars: int


ORDERS = {
    "ada": {"A-1": Order("kettle", 49), "A-2": Order("mug", 9)},
    "bo": {"B-1": Order("teapot", 18)},
}


@contextmanager
def ledger() -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(os.environ.get("DESK_LEDGER", "refunds.db"))) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS refunds (order_id PRIMARY KEY, dollars, key)")
        yield db


@agent_tool
def list_orders(ctx: ToolContext) -> dict[str, Order]:
    """List the customer's orders, by their ids."""
    # The customer comes from the login, so no prompt can reach another's orders.
    return ORDERS.get(ctx.deps.get("customer"), {})


@agent_tool
def refund(ctx: ToolContext, order_id: str, dollars: int) -> str:
    """Pay back some or all of one of the customer's orders. Each can be refunded once."""
    if (order := list_orders(ctx).get(order_id)) is None:
        raise ModelRetry(f"There is no order {order_id}.")
    if not 0 < dollars <= order.dollars:
        raise ModelRetry(f"A refund of {order_id} can be $1 to ${order.dollars}.")
    with ledger() as db:
        row = order_id, dollars, ctx.idempotency_key
        db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", row)
        [key] = db.execute("SELECT key FROM refunds WHERE order_id = ?", [order_id]).fetchone()
    # A crash can deliver a call again. The key tells that apart from a second request.
    if key != ctx.idempotency_key:
        raise ModelRetry(f"{order_id} has already been refunded.")
    return f"Refunded ${dollars} for your {order.item}."


@agent_tool
def list_refunds() -> dict[str, int]:
    """List every refund so far, as dollars by order."""
    with ledger() as db:
        return dict(db.execute("SELECT order_id, dollars FROM refunds"))

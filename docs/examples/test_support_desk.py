"""The support desk's unit tests. They need no broker and no key: `pytest test_support_desk.py`."""

import sqlite3
from contextlib import closing

import pytest

import support_desk
from calfkit import ToolContext
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call

pytestmark = pytest.mark.asyncio

REFUND = tool_call("refund", order="A-1001", charge="ch_2")


@pytest.fixture
def refunded(tmp_path, monkeypatch):
    """Gives the desk an empty ledger, and lists the charges that it has paid back."""
    monkeypatch.setenv("SUPPORT_LEDGER", str(tmp_path / "ledger.db"))
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as ledger:
        yield lambda: ledger.execute("SELECT charge, cents FROM refunds").fetchall()


async def test_a_double_charge_is_checked_by_billing_and_refunded(refunded):
    model = ScriptedModel(
        [
            tool_call("message_agent", name="billing", message="What was A-1001 charged?"),
            tool_call("list_charges", order="A-1001"),
            lambda request: f"Twice: {request.messages[-1].content}",
            tool_call("handoff_to_agent", name="refunds", message="ch_2 is a duplicate."),
            REFUND,
            lambda request: f"Sorry about that. {request.messages[-1].content}",
        ]
    )
    async with MemoryMesh(*support_desk.build(model)) as client:
        result = await client.agent("triage").execute("I paid twice for A-1001.", timeout=30)

    assert result.output == "Sorry about that. Refunded $49.00."
    assert result.emitter_node_id == "refunds"
    assert refunded() == [("ch_2", 4900)]
    seen_by_refunds = "\n".join(message.content for message in model.requests[4].messages)
    assert 'Twice: {"ch_1":4900,"ch_2":4900}' in seen_by_refunds


async def test_a_second_request_for_a_refund_is_refused(refunded):
    model = ScriptedModel([REFUND, REFUND, "Done."])
    async with MemoryMesh(*support_desk.build(model)) as client:
        await client.agent("refunds").execute("Refund ch_2.", timeout=30)

    assert model.requests[-1].messages[-1].content == "That charge has already been refunded."
    assert refunded() == [("ch_2", 4900)]


async def test_a_call_that_is_delivered_again_pays_once_and_gives_the_same_answer(refunded):
    async for ledger in support_desk.open_ledger(None):
        ctx = ToolContext(resources={"ledger": ledger}, idempotency_key="call-1")
        answers = [await support_desk.refund(ctx, "A-1001", "ch_2") for _ in range(2)]

    assert answers == ["Refunded $49.00."] * 2
    assert refunded() == [("ch_2", 4900)]

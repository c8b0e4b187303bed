"""A walk through every view, for axe to check and for screenshots."""

import asyncio
from contextlib import suppress

from playwright.async_api import expect

from calfkit import Allow, NodeFaultError
from console.tabs import details, rows, says, send, show, step, thread
from harness.waiting import eventually
from harness.web.browser import button

COMPLAINT = "Hi, I think that I paid twice for my kettle. Could you check order A-1042?"


async def prepare(desk):
    """Leave a run of each status, and a dead letter."""
    settled = await desk.start(COMPLAINT, "ticket-4817")
    [approval] = await eventually(desk.client.approvals.list, 90)
    await asyncio.sleep(2 * desk.pace)
    await desk.client.approvals.resolve(approval.id, Allow(), by="olga")
    await settled.result()
    with suppress(NodeFaultError):
        await (await desk.start("Collect A-2210", "ticket-4818")).result()
    await desk.start("Label A-3177", "ticket-4819")
    await desk.start("Refund A-5120", "ticket-4820")
    await desk.start("Call the customer back on Monday.", "note-311", agent="notes")


async def walk(page):
    """Yield each view's name while it is shown."""
    await show(page, "mesh")
    await says(page, "Called but not served: print_label")
    yield "mesh"
    await rows(page, "Nodes").get_by_role("link", name="support").click()
    await expect(details(page)).to_contain_text("Consults")
    yield "mesh-node"

    await show(page, "runs")
    await expect(page.get_by_role("group", name="Failures")).to_contain_text("of runs")
    yield "runs"
    await button(page, "Resume failed…").click()
    await expect(page.get_by_role("dialog")).to_contain_text("can be resumed")
    yield "runs-resume"
    await page.keyboard.press("Escape")

    await show(page, "runs/ticket-4817")
    await says(page, COMPLAINT)
    await step(page, "find_order").click()
    await expect(details(page)).to_contain_text("Kettle")
    yield "run"
    await show(page, "runs/ticket-4818")
    await says(page, "This run failed", "Collect A-2210")
    yield "run-failed"
    await show(page, "runs/ticket-4820")
    await says(page, "asks to call", "Refund A-5120")
    yield "run-waiting"

    await show(page, "approvals")
    await says(page, "A-5120")
    yield "approvals"
    await page.get_by_role("link", name="A-5120").dispatch_event("click")
    await says(page, "Refund A-5120")
    await button(page, "Edit…").click()
    yield "approval"

    async for name in _chat(page):
        yield name

    await show(page, "deadletters")
    await says(page, "Call the customer back")
    yield "deadletters"
    await page.get_by_role("link", name="Call the customer back").click()
    await says(page, "Why it was set aside")
    yield "deadletter"


async def _chat(page):
    await show(page, "chat")
    await says(page, "Knows every charge.")
    yield "chat-agents"
    await page.get_by_role("link", name="support").click()
    await send(page, COMPLAINT)
    await expect(button(page, "Allow")).to_be_visible()
    yield "chat-approval"
    await button(page, "Allow").click()
    await expect(thread(page)).to_contain_text("R-20931")
    await expect(thread(page)).to_have_attribute("aria-busy", "false")
    yield "chat"

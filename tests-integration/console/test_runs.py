import asyncio
import re
from contextlib import suppress

from playwright.async_api import expect

from calfkit import Allow, NodeFaultError
from console.tabs import MARKS, details, rows, says, show, step
from harness.waiting import eventually
from harness.web.browser import button

pytestmark = MARKS


async def finish(desk, prompt, id, agent="support"):
    with suppress(NodeFaultError):
        await (await desk.start(prompt, id, agent)).result()


def ids(page):
    return rows(page, "Runs").get_by_role("link")


async def test_list_is_live_filtered_and_plotted(desk, visit):
    page = await visit("runs?id=list-")
    await says(page, "No run matches")
    await finish(desk, "Find A-1", "list-found")
    await finish(desk, "Collect A-2", "list-failed")
    await finish(desk, "Take it back.", "list-other", "returns")
    chat = desk.client.agent("support").conversation("list-talk")
    await chat.execute("Hello", correlation_id="list-turn")
    await expect(ids(page)).to_have_text(["list-turn", "list-other", "list-failed", "list-found"])
    await expect(rows(page, "Runs").nth(2)).to_contain_text("The carrier did not answer about A-2")
    await expect(page.get_by_role("group", name="Failures")).to_contain_text("125% of runs")
    await expect(page.get_by_role("group", name="Cost")).to_contain_text("$0.0")
    await expect(page.locator(".plot .bars.failed").first).to_have_attribute("d", re.compile("M"))

    await page.get_by_label("Status").select_option("Completed")
    await page.get_by_label("Agent").select_option("support")
    await page.get_by_label("Time", exact=True).select_option("Last hour")
    await page.reload()
    await expect(ids(page)).to_have_text(["list-turn", "list-found"])
    await page.get_by_label("Conversation").fill("list-talk")
    await expect(ids(page)).to_have_text(["list-turn"])
    await page.get_by_label("Time", exact=True).select_option("Between…")
    await page.get_by_label("From").fill("2020-01-01T00:00")
    await page.get_by_label("To", exact=True).fill("2020-01-02T00:00")
    await says(page, "No run matches")
    await button(page, "Clear filters").click()
    await expect(page.get_by_label("Run id")).to_be_empty()
    await expect(ids(page).first).to_have_text("list-turn")

    await show(page, "runs?status=sideways")
    await says(page, "Cannot load the runs")


async def test_list_pages_on_and_back_and_each_page_has_an_address(desk, visit):
    await finish(desk, "Hello", "page-oldest")
    await asyncio.gather(*(finish(desk, "Hello", f"page-{number}") for number in range(50)))
    page = await visit("runs?id=page-")
    await button(page, "Older").click()
    await expect(ids(page)).to_have_text(["page-oldest"])
    await button(page, "Newer").click()
    await expect(ids(page)).to_have_count(50)
    await button(page, "Older").click()
    await page.reload()
    await expect(ids(page)).to_have_text(["page-oldest"])
    await button(page, "Newest").click()
    await expect(ids(page)).to_have_count(50)


async def test_bulk_resume_gives_the_count_and_resumes_only_what_it_counted(desk, visit):
    for id in "bulk-1", "bulk-2", "other-3":
        await finish(desk, "Collect A-3", id)
    page = await visit("runs?id=bulk-")
    await expect(rows(page, "Runs")).to_have_text([re.compile("^failed")] * 2)
    await button(page, "Resume failed…").click()
    await expect(page.get_by_role("dialog")).to_contain_text("2 failed runs under these filters")

    await finish(desk, "Collect A-3", "bulk-late")
    desk.is_carrier_up = True
    await button(page, "Resume 2 runs").click()
    await expect(page.get_by_role("dialog")).to_contain_text("Resumed 2 of 2 runs.")
    await button(page, "Close").click()
    statuses = [re.compile(f"^{status}") for status in ("failed", "completed", "completed")]
    await expect(rows(page, "Runs")).to_have_text(statuses)
    assert (await desk.client.runs.get("other-3")).status == "failed"


async def test_timeline_is_nested_and_to_scale_with_each_steps_input_and_output(desk, visit):
    await finish(desk, "Return A-77", "nested/1 ?#%")
    page = await visit("runs?id=nested")
    await ids(page).click()
    await says(page, "Return A-77", "Send it back within 30 days.")
    levels = {"Consult billing": 2, "list_charges": 4, "Attempt 1 failed": 5, "Handoff to": 2}
    for name, level in levels.items():
        await expect(step(page, name)).to_have_attribute("aria-level", str(level))
    consult, call, handoff = [
        await step(page, name).locator(".bar").bounding_box()
        for name in ("Consult billing", "list_charges", "Handoff to")
    ]
    assert consult["x"] < call["x"] < call["x"] + call["width"] < handoff["x"]
    assert call["width"] < consult["width"]

    await step(page, "list_charges").click()
    await page.reload()
    await expect(details(page)).to_contain_text(re.compile(r'"order": "A-77".*49', re.DOTALL))
    await button(page, "Zoom to this step").click()
    await expect(step(page, "Handoff to").locator(".bar")).to_have_count(0)
    await step(page, "Attempt 1 failed").click()
    await expect(details(page)).to_contain_text("The bank is busy.")
    await step(page, "Model turn 1").first.click()
    await expect(details(page)).to_contain_text(re.compile(r"\d+ in, \d+ outCost\$0\.0"))


async def test_long_run_draws_only_the_steps_in_sight_and_reaches_its_last(desk, visit):
    await finish(desk, "Survey", "long")
    page = await visit("runs/long")
    await says(page, "103 steps")
    assert await page.get_by_role("treeitem").count() < 100
    await page.get_by_role("tree").press("End")
    await expect(step(page, "Model turn 2")).to_be_in_viewport()
    await expect(details(page)).to_contain_text("All are there.")


async def test_run_says_what_it_waits_for_and_grows_live(desk, visit):
    page = await visit("runs/growing")
    await says(page, "There is no such run")
    await desk.start("Refund A-4", "growing")
    await says(page, "Waiting for approval of refund")
    await expect(step(page, "Approval")).to_contain_text("pending")

    [approval] = await eventually(desk.client.approvals.list)
    await desk.client.approvals.resolve(approval.id, Allow(), by="kim")
    await expect(step(page, "Approval")).to_contain_text("allowed by kim")
    await expect(step(page, "Model turn 2")).to_be_visible()
    await says(page, "Allowed by kim", "Outcome: Refunded 49 euros.")


async def test_failed_run_says_why_and_is_resumed(desk, visit):
    await finish(desk, "Collect A-5", "broken")
    page = await visit("runs/broken")
    await says(page, "This run failed", "The carrier did not answer about A-5")
    desk.is_carrier_up = True
    await button(page, "Resume").click()
    await says(page, "It will be fetched.")
    await expect(step(page, "Resumed")).to_be_visible()
    await expect(button(page, "Resume")).to_be_hidden()


async def test_run_is_cancelled_after_a_confirmation(desk, visit):
    await desk.start("Refund A-6", "unwanted")
    page = await visit("runs/unwanted")
    await says(page, "asks to call")
    await button(page, "Cancel…").click()
    await button(page, "Cancel the run").click()
    await says(page, "This run was cancelled", "This call no longer waits")
    assert (await desk.client.runs.get("unwanted")).status == "cancelled"


async def test_run_whose_id_a_browser_drops_from_a_path_is_opened(desk, visit):
    await finish(desk, "Collect A-9", "..")
    await says(await visit("runs/.."), "The carrier did not answer about A-9")

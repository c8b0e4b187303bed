import asyncio
import re

from playwright.async_api import expect

from console.tabs import MARKS, says
from harness.waiting import eventually
from harness.web.browser import button

pytestmark = MARKS
ACCOUNT = 12345678901234567891


async def test_inbox_shows_each_call_to_be_allowed_denied_or_edited(desk, visit):
    handles = []
    for number in 1, 2, 3:
        handles.append(await desk.start(f"Refund A-{number}", f"inbox-{number}"))
        await eventually(lambda n=number: count_is(desk, n))
    page = await visit("approvals")
    await expect(page.get_by_role("link", name="Approvals")).to_have_text("Approvals3")
    await says(page, "support asks to call refund", "Refund A-1", re.compile(r"Waiting for \d"))
    await says(page, 'Its steps so farrefund order: "A-1"')
    await button(page, "Allow").click()
    await says(page, "Allowed by olga")

    await page.get_by_role("link", name="Next call").click()
    await says(page, "Refund A-2")
    await button(page, "Deny…").click()
    await page.keyboard.type("It was used.")
    await button(page, "Deny the call").click()
    await says(page, "Denied by olga", "It was used.")

    await page.get_by_role("link", name="Next call").click()
    await says(page, "Refund A-3")
    await button(page, "Edit…").click()
    shown = await page.get_by_label("Arguments").input_value()
    for wrong, problem in ("[]", "must be a JSON object"), (shown[:-1], "not valid JSON"):
        await page.get_by_label("Arguments").fill(wrong)
        await button(page, "Allow with these").click()
        await expect(page.get_by_role("alert")).to_contain_text(problem)
    await page.get_by_label("Arguments").fill(shown.replace("49", "20"))
    await button(page, "Allow with these").click()
    await says(page, "Allowed by olga, with edited arguments", "Nothing else waits.")

    results = [await handle.result() for handle in handles]
    assert "It was used." in results[1].output
    assert sorted(desk.refunds) == [("A-1", 49, ACCOUNT), ("A-3", 20, ACCOUNT)]


async def count_is(desk, count):
    return len(await desk.client.approvals.list()) == count


async def test_two_who_decide_at_once_and_one_who_watches_all_see_who_won(desk, visit):
    handle = await desk.start("Refund A-8", "contested")
    olga, oscar, watcher = [await visit("approvals", login) for login in ("olga", "oscar", "olga")]
    await says(watcher, "asks to call")
    both_have_pressed = asyncio.Barrier(2)

    async def hold_until_both(route):
        if route.request.method == "POST":
            await both_have_pressed.wait()
        await route.continue_()

    for page in olga, oscar:
        await page.route("**/api/approvals/*", hold_until_both)
    await button(oscar, "Deny…").click()
    await asyncio.gather(button(olga, "Allow").click(), button(oscar, "Deny the call").click())

    await handle.result()
    winner, loser, verdict = (
        (olga, oscar, "Allowed by olga") if desk.refunds else (oscar, olga, "Denied by oscar")
    )
    for page in olga, oscar, watcher:
        await says(page, verdict)
    await says(loser, "That decision came first, so yours had no effect.")
    await expect(winner.get_by_role("main")).not_to_contain_text("came first")
    for page in olga, oscar:
        await page.unroute_all(behavior="ignoreErrors")

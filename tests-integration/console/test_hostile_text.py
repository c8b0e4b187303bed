"""Markup in every field stays text."""

from contextlib import suppress
from urllib.parse import quote

from playwright.async_api import expect

from calfkit import Agent, Deny, NodeFaultError, Worker
from calfkit.testing import ScriptedModel
from console.desk import HOSTILE
from console.tabs import MARKS, details, says, send, serious_faults, show, step, thread
from harness.waiting import eventually
from harness.web.browser import button

pytestmark = MARKS


async def shows_as_text(page, within=None):
    await expect(within or page.get_by_role("main")).to_contain_text(HOSTILE)
    assert await page.locator("main :is(img, script, #injected)").count() == 0
    assert await page.title() != "hacked"


async def test_ids_prompts_arguments_results_errors_and_reasons_stay_text(desk, visit):
    chat = desk.client.agent("support").conversation(HOSTILE)
    with suppress(NodeFaultError):
        await chat.execute(f"Collect {HOSTILE}", correlation_id=f"1{HOSTILE}")
    await desk.start(f"Refund {HOSTILE}\u202e{'x' * 3000}", f"2{HOSTILE}")
    await desk.start(HOSTILE, f"3{HOSTILE}", agent="notes")

    page = await visit(f"runs?conversation={quote(HOSTILE)}")
    await expect(page.get_by_label("Conversation")).to_have_value(HOSTILE)
    await shows_as_text(page)
    await page.get_by_role("link", name="1<img").click()
    await step(page, "book_pickup").click()
    await shows_as_text(page, details(page))
    await shows_as_text(page, page.get_by_role("heading", level=1))
    await shows_as_text(page, page.get_by_role("region", name="Summary"))

    await show(page, "approvals")
    await shows_as_text(page)
    await expect(page.get_by_role("group", name="Approval of")).to_contain_text("\\u202exxx")
    assert await serious_faults(page) == []
    [approval] = await eventually(desk.client.approvals.list)
    await desk.client.approvals.resolve(approval.id, Deny(HOSTILE), by=HOSTILE)
    await says(page, f"Denied by {HOSTILE}{HOSTILE}")
    await show(page, f"runs/{quote(f'2{HOSTILE}', safe='')}")
    await shows_as_text(page, step(page, "Approval"))

    await show(page, "deadletters")
    await page.get_by_role("link", name=HOSTILE).click()
    await says(page, "Why it was set aside")
    await shows_as_text(page)


async def test_descriptions_and_the_address_stay_text(desk, visit):
    odd = Agent("odd", description=HOSTILE, model_client=ScriptedModel([]))
    async with Worker(desk.client, [odd]):
        page = await visit("mesh?node=agent/odd")
        await shows_as_text(page, details(page))
        await show(page, "chat")
        await shows_as_text(page, page.get_by_role("link", name="odd"))
    for view in "chat/", "runs/", "runs?agent=", "deadletters/":
        await show(page, view + quote(HOSTILE, safe=""))
        await shows_as_text(page)


async def test_markdown_loads_nothing_and_links_only_to_the_web(visit):
    lines = [
        HOSTILE,
        "![cat](http://127.0.0.1:9/cat.png) ![inline](data:image/png;base64,AAAA)",
        "[a](javascript:alert(1)) [b](JaVaScRiPt&#58;alert(1)) [c](data:text/html,x) [d](/api/me)",
        "[e](//127.0.0.1:9) <javascript:alert(1)> [fine](https://example.com/?a=1&amp;b=2)",
        "<style>*{display:none}</style>",
        "1 < 2 &amp; 3 &#62; 2 `<b>&amp;</b>`",
    ]
    page = await visit("chat/support")
    await send(page, "\n\n".join(lines))
    answer = thread(page).locator(".answer")
    await expect(answer).to_contain_text("1 < 2 & 3 > 2 <b>&amp;</b>")
    await shows_as_text(page, thread(page).locator(".prompt"))
    await expect(answer).to_contain_text("<style>*{display:none}</style>")
    targets = await answer.locator("[href]").evaluate_all("links => links.map(a => a.href)")
    assert targets == ["http://127.0.0.1:9/cat.png", "https://example.com/?a=1&b=2"]

    await send(page, ">" * 20_000 + " deep")
    await expect(thread(page).locator(".answer").last).to_contain_text(">>>>")
    await expect(button(page, "Send")).to_be_visible()

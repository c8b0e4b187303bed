import re

from playwright.async_api import expect

from console.desk import PICTURE
from console.tabs import MARKS, says, send, thread
from harness.web.browser import button

pytestmark = MARKS


def answers(page):
    return thread(page).locator(".answer")


def prompts(page):
    return thread(page).locator(".prompt")


async def test_answer_streams_as_markdown_and_a_reload_loses_nothing(desk, visit):
    page = await visit("chat/support")
    await send(page, "Find A-1")
    await expect(answers(page).locator("strong")).to_have_text("A-1")
    await send(page, "Narrate")
    for _ in "live", "reloaded":
        await expect(answers(page)).to_have_text(["I found A-1.", "First half …"])
        await expect(prompts(page)).to_have_text(["Find A-1", "Narrate"])
        await thread(page).get_by_text("find_order").click()
        await expect(thread(page)).to_contain_text('"item": "Kettle"')
        await page.reload()

    elsewhere = await visit(page.url.partition("#/")[2])
    await expect(prompts(elsewhere)).to_have_text(["Find A-1", "Narrate"])
    desk.release.set()
    whole = ["I found A-1.", "First half … and the second half."]
    for tab in page, elsewhere:
        await expect(answers(tab)).to_have_text(whole)
    await expect(thread(page)).to_have_attribute("aria-busy", "false")
    await page.reload()
    await expect(answers(page)).to_have_text(whole)


async def test_hidden_tab_gives_up_its_connection_and_catches_up_when_shown(desk, visit):
    set_hidden = """value => {
        Object.defineProperty(document, "hidden", { value, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page = await visit("chat/support")
    await send(page, "Narrate")
    await expect(answers(page)).to_have_text("First half …")
    async with page.expect_event("requestfailed", lambda request: request.url.endswith("/events")):
        await page.evaluate(set_hidden, True)
    desk.release.set()
    await page.evaluate(set_hidden, False)
    await expect(answers(page)).to_have_text("First half … and the second half.")


async def test_approval_is_decided_in_the_chat_and_a_turn_is_stopped(desk, visit):
    page = await visit("chat/support")
    await send(page, "Refund A-2")
    await button(page, "Allow").click()
    await says(page, "Allowed by olga", "Outcome: Refunded 49 euros.")

    await send(page, "Refund A-3")
    await expect(button(page, "Allow")).to_be_visible()
    await button(page, "Stop").click()
    await says(page, "Stopped", "This call no longer waits")
    await send(page, "Collect A-4")
    await says(page, "This turn failed", "The carrier did not answer about A-4")
    await send(page, "Return A-5")
    await says(page, "billing › list_charges", "support handed off to returns")  # noqa: RUF001
    assert [order for order, *_ in desk.refunds] == ["A-2"]


async def test_files_are_sent_and_received(visit):
    page = await visit("chat/printer")
    files = [
        {"name": "lamp.png", "mimeType": "image/png", "buffer": PICTURE},
        {"name": "wrong.txt", "mimeType": "text/plain", "buffer": b"Not this."},
    ]
    await page.locator("input[type=file]").set_input_files(files)
    await button(page, "Remove wrong.txt").click()
    await send(page, "Print this.")
    await expect(prompts(page)).to_have_text(re.compile(r"^lamp\.png70 bytesPrint this\.$"))

    made = thread(page).get_by_role("link", name="image/png")
    await expect(made.locator("img")).to_have_js_property("naturalWidth", 1)
    async with page.expect_download() as download:
        await made.click()
    assert (await (await download.value).path()).read_bytes() == PICTURE
    await page.reload()
    await expect(prompts(page)).to_have_text("image/pngPrint this.")


async def test_conversations_are_listed_begun_anew_and_erased(visit):
    page = await visit("chat/billing", login="oscar")
    listed = page.get_by_role("navigation", name="Your conversations").get_by_role("link")
    await send(page, "First")
    await says(page, "It was charged twice.")
    await page.get_by_role("link", name="New chat").click()
    await expect(prompts(page)).to_have_count(0)
    await send(page, "Second")
    await expect(listed).to_have_count(2)

    await listed.last.click()
    await expect(prompts(page)).to_have_text(["First"])
    erased = page.url
    await button(page, "Erase this conversation").click()
    await button(page, "Erase").click()
    await expect(listed).to_have_count(1)
    await page.goto(erased)
    await says(page, "Chat with billing")


async def test_message_that_is_refused_goes_back_in_the_field(visit):
    page = await visit("chat/nobody")
    await send(page, "Anyone there?")
    await says(page, "Offline", "There is no agent 'nobody'")
    await expect(page.get_by_label("Message")).to_have_value("Anyone there?")

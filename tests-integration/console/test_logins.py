import re

from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount, Route

from calfkit.server import create_app
from console.tabs import MARKS, rows, says, send, show, thread
from harness.served import LOGINS, listening
from harness.web.browser import button

pytestmark = MARKS


def views(page):
    return page.get_by_role("navigation", name="Views").get_by_role("link")


async def test_links_token_leaves_the_address_and_lasts_until_signing_out(visit, server):
    page = await visit()
    await expect(page).to_have_url(f"{server.url}/#/mesh")
    entries = await page.evaluate("navigation.entries().map(entry => entry.url)")
    assert entries == [page.url]
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    await page.reload()
    await says(page, "1 schedule")
    assert [url for url in asked if "olga" in url or not url.startswith(f"{server.url}/")] == []
    assert await page.context.cookies() == []
    assert await page.evaluate("localStorage.length") == 0

    second = await page.context.new_page()
    await second.goto(f"{server.url}/#/approvals")
    await says(second, "Nothing waits for a decision")
    await button(second, "Sign out").click()
    await says(page, "Sign in to Calfkit")
    await second.reload()
    await says(second, "Sign in to Calfkit")


async def test_with_no_token_it_asks_for_one_and_then_shows_the_view(visit, server):
    page = await visit("approvals", login=None)
    for wrong in "wrong", "wröng ☃":
        await page.get_by_label("Token").fill(wrong)
        await page.keyboard.press("Enter")
        await expect(page.get_by_label("Token")).to_be_empty()
        await expect(page.get_by_role("alert")).to_contain_text("does not accept that token")
    await page.get_by_label("Token").fill(f" {server.url}/#token=oscar ")
    await page.keyboard.press("Enter")
    await says(page, "Nothing waits for a decision")


async def test_login_that_is_withdrawn_is_asked_to_sign_in(visit, monkeypatch):
    page = await visit("runs", login="oscar")
    await says(page, "Every run")
    monkeypatch.delitem(LOGINS, "oscar")
    await says(page, "Sign in to Calfkit")


async def test_caller_who_is_no_operator_sees_only_their_own_chats_and_runs(desk, visit):
    await desk.start("Find A-1", "not-hers")
    page = await visit(login="ada")
    refused = []
    page.on("response", lambda reply: reply.status == 403 and refused.append(reply.url))
    await expect(views(page)).to_have_text(["Runs", "Chat"])
    await page.get_by_role("link", name="support").click()
    await send(page, "Refund A-2")
    await expect(thread(page)).to_contain_text("Waiting for a person to decide")
    await expect(button(page, "Allow")).to_have_count(0)
    await expect(thread(page)).not_to_contain_text("euros")

    await views(page).first.click()
    await expect(rows(page, "Runs")).to_have_text([re.compile("waiting")])
    await rows(page, "Runs").get_by_role("link").click()
    await says(page, "I will ask a colleague.")
    await button(page, "Cancel…").click()
    await button(page, "Cancel the run").click()
    await says(page, "This run was cancelled")

    await show(page, "runs/not-hers")
    await says(page, "There is no such run")
    await show(page, "approvals")
    await says(page, "for operators only")
    assert refused == []


async def test_it_works_under_a_prefix_with_a_cookie_and_cannot_be_framed(desk, visit):
    async def by_cookie(request):
        return LOGINS.get(request.cookies.get("login"))

    async def sign_in(request):
        reply = HTMLResponse('<iframe src="/ops/mesh/"></iframe>')
        reply.set_cookie("login", "olga")
        return reply

    console = Mount("/ops/mesh", create_app(desk.client, authenticate=by_cookie))
    async with listening(Starlette(routes=[Route("/sign-in", sign_in), console])) as url:
        page = await visit(login=None, url=f"{url}/ops/mesh")
        await says(page, "Sign in to Calfkit")

        framing = await page.context.browser.new_page()
        async with framing.expect_console_message(lambda said: "frame-ancestors" in said.text):
            await framing.goto(f"{url}/sign-in")
        await page.context.add_cookies(await framing.context.cookies())
        await framing.close()

        await page.reload()
        await show(page, "chat/support")
        await send(page, "Find A-3")
        await expect(thread(page)).to_contain_text("I found A-3.")
        await expect(button(page, "Sign out")).to_have_count(0)

"""docs/examples/web, in headless Chromium."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from harness.names import free_port

pytestmark = pytest.mark.xdist_group("tansu")

EXAMPLE = Path(__file__).parents[2] / "docs/examples/web"
# Playwright turns background networking off too. The last rule leaves only loopback reachable.
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img src=x onerror=document.title='hacked'> <b>bold</b> &amp;"
ASKING = "You wrote: “{}” I will ask a colleague to approve a refund."
PAID = "Thank you for waiting. 24.90 euros are on their way back to you."

expect.set_options(timeout=60_000)


@pytest.fixture
async def page():
    chromium = shutil.which("chromium")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Install chromium.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = await browser.new_page(viewport={"width": 800, "height": 600})
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        await browser.close()
    assert errors == []


@pytest.fixture
def serve(processes):
    port = free_port()

    async def serve(**env):
        command = sys.executable, "-B", "-m", "uvicorn", "app:app", "--port", port
        server = processes.spawn(*command, env=env, cwd=EXAMPLE)
        await server.wait_for("Uvicorn running")
        return server

    serve.url = f"http://127.0.0.1:{port}"
    return serve


def button(page, name):
    return page.get_by_role("button", name=name)


async def shows(page, status, *paragraphs):
    await expect(page.get_by_role("status")).to_have_text(status)
    await expect(page.locator("#log > p")).to_have_text(list(paragraphs))


async def ask(page, message):
    await page.get_by_label("Message").fill(message)
    await button(page, "Send").click()
    await shows(page, "Running", ASKING.format(message))
    await expect(button(page, "Approve")).to_be_visible()


async def test_page_streams_resumes_approves_denies_and_cancels(page, serve, tmp_path):
    server = await serve()
    await page.goto(serve.url)

    await ask(page, MARKUP)
    await page.reload()
    await shows(page, "Running", ASKING.format(MARKUP))
    await expect(page.locator("#approvals")).to_contain_text('"order": "A-1042"')
    await page.screenshot(path=tmp_path / "waiting.png")
    assert await page.locator("#log img, #log b").count() == 0
    assert "Paying" not in server.output

    await button(page, "Approve").click()
    await shows(page, "Done", ASKING.format(MARKUP), "refund: success", PAID)
    await page.reload()
    await shows(page, "Done", ASKING.format(MARKUP), "refund: success", PAID)
    await expect(page.get_by_role("button")).to_have_text(["Send"])
    await page.screenshot(path=tmp_path / "done.png")

    await ask(page, "Second.")
    await button(page, "Deny").click()
    told = "Thank you for waiting. The call was denied. A colleague turned it down."
    await shows(page, "Done", ASKING.format("Second."), "refund: denied", told)

    await ask(page, "Third.")
    await button(page, "Cancel").click()
    await shows(page, "The run was cancelled.", ASKING.format("Third."))
    await expect(page.get_by_role("button")).to_have_text(["Send"])

    late = await page.request.put(f"{serve.url}/approvals/unknown", data={"allow": True})
    assert late.status == 409
    assert server.output.count("Paying") == 1
    assert "Traceback" not in server.output


async def test_open_page_carries_on_after_the_server_is_killed(page, serve, tansu_broker):
    first = await serve(CALFKIT_MESH_URL=tansu_broker.address)
    await page.goto(serve.url)
    await ask(page, "Broken.")
    first.kill()
    await shows(page, "Reconnecting", ASKING.format("Broken."))

    second = await serve(CALFKIT_MESH_URL=tansu_broker.address)
    await shows(page, "Running", ASKING.format("Broken."))
    await button(page, "Approve").click()
    await shows(page, "Done", ASKING.format("Broken."), "refund: success", PAID)
    assert (first.output + second.output).count("Paying") == 1

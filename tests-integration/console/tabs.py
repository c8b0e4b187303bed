"""A tab with the console in it, and what must hold of every one."""

from contextlib import asynccontextmanager

import pytest
from playwright.async_api import expect

from harness.web.browser import PATIENCE_MS
from harness.web.npm import node_modules

MARKS = [pytest.mark.asyncio(loop_scope="session"), pytest.mark.xdist_group("console")]
DESKTOP = {"width": 1360, "height": 860}
PHONE = {"width": 390, "height": 780}


@asynccontextmanager
async def opened_tab(browser, url, login, view=None, **options):
    """Fails if the page throws, or tries anything that its security policy forbids."""
    defaults = {"viewport": DESKTOP, "reduced_motion": "reduce", "timezone_id": "UTC"}
    context = await browser.new_context(**defaults | options)
    context.set_default_timeout(PATIENCE_MS)
    faults = []

    def check_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    context.on("weberror", lambda event: faults.append(event.error))
    context.on("console", check_message)
    try:
        page = await context.new_page()
        await page.goto(f"{url}/#token={login}" if login else f"{url}/")
        if view:
            await show(page, view)
        yield page
    finally:
        await context.close()
    assert faults == []


async def show(page, view):
    await page.evaluate("view => { location.hash = `#/${view}` }", view)


async def says(page, *texts):
    for text in texts:
        await expect(page.get_by_role("main")).to_contain_text(text)


def rows(page, table):
    return page.get_by_role("table", name=table).locator("tbody tr")


def step(page, name):
    return page.get_by_role("treeitem", name=name)


def details(page):
    return page.get_by_role("region", name="Details")


def thread(page):
    return page.get_by_role("log", name="Conversation")


async def send(page, message):
    await expect(thread(page)).to_have_attribute("aria-busy", "false")
    await page.get_by_label("Message").fill(message)
    await page.keyboard.press("Enter")


async def serious_faults(page):
    """What axe finds, and anything that makes the page wider than its window."""
    if not await page.evaluate("'axe' in window"):
        await page.evaluate((node_modules() / "axe-core/axe.min.js").read_text())
    # With `preload`, axe itself would break the page's policy.
    found = await page.evaluate(
        "axe.run({ preload: false, resultTypes: ['violations'] }).then(found => found.violations)"
    )
    faults = [
        f"{rule['id']}: {node['html'][:200]} {node['failureSummary']}"
        for rule in found
        for node in rule["nodes"]
        if rule["impact"] in ("serious", "critical")
    ]
    is_too_wide = await page.evaluate("document.documentElement.scrollWidth > innerWidth")
    return faults + ["The page scrolls sideways."] * is_too_wide

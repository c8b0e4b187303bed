"""Debian's Chromium, which can reach only loopback."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from harness.programs import require

PATIENCE_MS = 60_000
# Playwright turns background networking off too. The last rule leaves only loopback reachable.
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--font-render-hinting=none",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=PATIENCE_MS)


@asynccontextmanager
async def chromium():
    # The whole browser builds a window for each test, which takes several times the CPU.
    light = shutil.which("chromium-headless-shell")
    program = light or require("chromium", "What runs in a browser", "Install Chromium.")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        try:
            yield browser
        finally:
            await browser.close()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)

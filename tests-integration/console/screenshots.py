"""Makes the README's picture of the console. Given a folder, puts one of every view there."""

import asyncio
import random
import sys
import tempfile
from contextlib import suppress
from itertools import product
from pathlib import Path

from calfkit import NodeFaultError
from console.desk import Desk
from console.tabs import DESKTOP, PHONE, opened_tab
from console.tour import prepare, walk
from harness.brokers.tansu import TansuBroker
from harness.served import Server
from harness.web.browser import chromium
from harness.web.npm import ROOT

PICTURE = ROOT / "docs/images/console.png"
LOOKS = list(product(["light", "dark"], {"desktop": DESKTOP, "phone": PHONE}.items()))


async def customers(desk):
    chance = random.Random(1)

    async def ask(number):
        await asyncio.sleep(chance.uniform(0, 25))
        verb = chance.choice(["Find"] * 6 + ["Return"] * 2 + ["Collect"])
        with suppress(NodeFaultError):
            await (await desk.start(f"{verb} A-{number * 7}", f"ticket-{number}")).result()

    await asyncio.gather(*map(ask, range(4790, 4817)))


async def take(address, folder):
    async with Desk(pace=1).serving(address) as desk, Server(desk.client) as server:
        await (await desk.start("Return A-1", "ticket-4789")).result()
        await customers(desk)
        await prepare(desk)
        desk.pace = 0
        async with chromium() as browser:
            for theme, (width, size) in LOOKS if folder else LOOKS[:1]:
                look = {"color_scheme": theme, "viewport": size}
                async with opened_tab(browser, server.url, "olga", **look) as page:
                    async for view in walk(page):
                        await page.mouse.move(0, 0)
                        if folder:
                            await page.screenshot(path=folder / f"{view}-{width}-{theme}.png")
                        elif view == "run":
                            await page.set_viewport_size(DESKTOP | {"height": 1000})
                            await page.screenshot(path=PICTURE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, TansuBroker(Path(scratch)) as broker:
        asyncio.run(take(broker.address, Path(sys.argv[1]) if sys.argv[1:] else None))

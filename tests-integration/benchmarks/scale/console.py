"""How soon the console can be used, in Chromium, with a large index in a warm server."""

import statistics

from benchmarks.figures import show
from benchmarks.scale.run_index import FAILED, fill, sample_rows
from benchmarks.served import served
from harness.web.browser import chromium

TRIES = 5
ROWS = "document.querySelectorAll('table:not([aria-busy=true]) tbody tr').length"
PLOTS = "document.querySelector('.plot .bars')?.getAttribute('d')"
STEPS = "document.querySelector('[role=treeitem]')"
# The browser keeps the time, and stops it in the frame after the one that has drawn the thing.
CLOCK = """async () => {{
    const frame = () => new Promise(requestAnimationFrame);
    const began = {began};
    while (!({condition})) await frame();
    await frame();
    return performance.now() - began;
}}"""


async def loading(page, url, condition):
    await page.goto("about:blank")
    await page.goto(url, wait_until="commit")
    return await page.evaluate(CLOCK.format(began=0, condition=condition))


async def acting(page, action, condition):
    began = f"performance.now(); {action}; await frame()"
    return await page.evaluate(CLOCK.format(began=began, condition=condition))


async def one_visit(browser, url, long_run):
    """Each visit has a new profile, whose cache is empty."""
    page = await browser.new_page(viewport={"width": 1360, "height": 860})
    await page.add_init_script("sessionStorage.setItem('calfkit / token', 'operator')")
    runs, full = f"{url}/#/runs", f"{ROWS} === 50"
    took = {"The list, on a first visit": await loading(page, runs, full)}
    took["The list, with the files cached"] = await loading(page, runs, full)
    took["The list and its plots"] = await loading(page, runs, PLOTS)
    older = "document.querySelector('.pager button:last-child').click()"
    took["Its next page"] = await acting(page, older, full)
    failures = f"{runs}?status=failed"
    took[f"Its {FAILED} failed runs"] = await loading(page, failures, f"{ROWS} === {FAILED}")
    took["The long run"] = await loading(page, f"{runs}/{long_run}", STEPS)
    last = (
        "document.querySelector('[role=tree]')"
        ".dispatchEvent(new KeyboardEvent('keydown', { key: 'End' }))"
    )
    took["Its last step's output"] = await acting(
        page, last, "document.querySelector('.panel pre')"
    )
    await page.close()
    return took


async def measure(rig):
    size, steps = rig.size(100_000, 1000), rig.size(1000, 100)
    async with rig.mesh(rig.kafka) as mesh:
        sample = await sample_rows(mesh)
    async with rig.mesh(rig.kafka, apart=True) as mesh:
        await fill(mesh.client, sample, size)
        await mesh.start("both")
        # A round is a model turn and a tool call.
        long_run = (await mesh.agent.execute(f"rounds={steps // 2}", timeout=600)).correlation_id
        async with served(rig, mesh) as server, chromium() as browser:
            _, *visits = [await one_visit(browser, server.url, long_run) for _ in range(1 + TRIES)]
    rows = {
        name: {
            "Median": f"{statistics.median(visit[name] for visit in visits):.0f} ms",
            "Slowest": f"{max(visit[name] for visit in visits):.0f} ms",
        }
        for name in visits[0]
    }
    show(f"`console`: {size:,} runs, and one of {steps:,} steps", rows)

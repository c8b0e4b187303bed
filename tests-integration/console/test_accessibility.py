from playwright.async_api import expect

from console.tabs import DESKTOP, MARKS, PHONE, details, says, serious_faults, show, step
from console.tour import prepare, walk
from harness.web.browser import button

pytestmark = MARKS


async def test_axe_finds_no_serious_fault_in_any_view_in_either_theme(desk, visit):
    await prepare(desk)
    page, faults = await visit(), {}
    async for view in walk(page):
        for theme, size in ("dark", PHONE), ("light", DESKTOP):
            await page.emulate_media(color_scheme=theme)
            await page.set_viewport_size(size)
            faults[view, theme] = await serious_faults(page)
    signed_out = await visit(login="wrong")
    await says(signed_out, "does not accept that token")
    for theme in "dark", "light":
        await signed_out.emulate_media(color_scheme=theme)
        faults["sign-in", theme] = await serious_faults(signed_out)
    assert {place: found for place, found in faults.items() if found} == {}


async def test_keyboard_alone_finds_a_run_and_reads_its_steps(desk, visit):
    await (await desk.start("Return A-9", "by-keyboard")).result()
    page = await visit()
    await says(page, "Mesh")

    await page.keyboard.type("?")
    await expect(page.get_by_role("dialog")).to_contain_text("Go to Runs")
    await page.keyboard.press("Escape")
    await expect(page.get_by_role("dialog")).to_be_hidden()
    await page.keyboard.type("gr")
    await expect(page.get_by_label("Run id")).to_be_visible()
    await page.keyboard.type("/by-key")
    await says(page, "1 run on this page")
    await page.get_by_role("link", name="by-keyboard").press("Enter")

    await expect(step(page, "Handoff to returns")).to_be_visible()
    for _ in range(3):
        await page.get_by_role("tree").press("ArrowDown")
    await expect(details(page)).to_contain_text("It was charged twice.")
    await page.keyboard.press("ArrowLeft")
    await expect(step(page, "list_charges")).to_be_hidden()
    await page.keyboard.press("ArrowRight")
    await expect(step(page, "list_charges")).to_be_visible()
    await page.keyboard.press("Escape")
    await expect(details(page)).to_be_hidden()


async def test_theme_follows_the_system_until_the_other_is_chosen(visit):
    page = await visit(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(15, 16, 20)")
    await button(page, "Use the light theme").click()
    await page.reload()
    await expect(page.locator("body")).to_have_css("background-color", "rgb(248, 248, 250)")
    await show(page, "nowhere/%E0%A4%A")
    await says(page, "There is no such page")

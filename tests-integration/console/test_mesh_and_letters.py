from itertools import combinations

from playwright.async_api import expect

from console.tabs import MARKS, details, rows, says
from harness.waiting import eventually
from harness.web.browser import button

pytestmark = MARKS


async def test_mesh_shows_who_calls_whom_and_what_nobody_serves(desk, visit):
    await desk.start("Label A-1", "unserved")
    page = await visit("mesh")
    graph = page.get_by_role("region", name="Who calls whom")
    await expect(graph.get_by_role("link", name="print_label")).to_contain_text("Not served · lag")
    await says(page, "Called but not served: print_label (")
    await expect(graph.get_by_role("link", name="billing")).to_contain_text("1 replica")
    chain = "digest", "support", "billing", "list_charges"
    lefts = [(await graph.get_by_role("link", name=name).bounding_box())["x"] for name in chain]
    assert lefts == sorted(set(lefts))

    await graph.get_by_role("link", name="digest").click()
    await expect(details(page)).to_contain_text("0 8 29 2 *")
    await details(page).get_by_role("link", name="support").click()
    await page.reload()
    for text in "Consultsbilling", "Hands off toreturns", "Started bydigest", "find_order":
        await expect(details(page)).to_contain_text(text)
    await details(page).get_by_role("link", name="See its runs").click()
    await expect(page.get_by_label("Agent")).to_have_value("support")


async def test_tangled_mesh_is_laid_out_with_no_node_on_another(visit):
    names = [f"agent/{number}" for number in range(30)]
    pairs = [(a, b) for a in range(30) for b in range(30) if (a * 7 + b * 3) % 17 == 0]
    edges = [{"source": names[a], "target": names[b]} for a, b in pairs]
    page = await visit()
    drawn = await page.evaluate(
        "async mesh => (await import('./console/any/mesh/layout.js')).layOut(...mesh)",
        [[{"id": name, "kind": "agent"} for name in names], edges],
    )
    assert len(drawn["nodes"]) == 30
    assert len(drawn["edges"]) == sum(a != b for a, b in pairs)
    assert not any("NaN" in edge["path"] for edge in drawn["edges"])
    for a, b in combinations(drawn["nodes"], 2):
        assert abs(a["x"] - b["x"]) > 184 or abs(a["y"] - b["y"]) > 54


async def test_mesh_counts_each_kind_of_node(visit):
    node = {"kind": "toolbox", "replicas": 1, "lag": 0, "tools": []}
    mesh = {"nodes": [node | {"id": name, "name": name} for name in ("docs", "git")], "edges": []}
    page = await visit("runs")
    await page.route("**/api/mesh", lambda route: route.fulfill(json=mesh))
    await page.get_by_role("link", name="Mesh").click()
    await says(page, "2 toolboxes")


async def test_dead_letter_is_read_and_replayed(desk, visit):
    page = await visit("deadletters")
    await desk.start("Buy milk.", "milk", agent="notes")
    await rows(page, "Dead letters").get_by_role("link", name="Buy milk.").click()
    await says(page, "OSError: There is no room to file: Buy milk.", "notes, partition")

    await button(page, "Replay…").click()
    await button(page, "Go back").click()
    await expect(button(page, "Replay…")).to_be_focused()
    await button(page, "Replay…").click()
    await button(page, "Replay").click()
    await says(page, "Sent to archive again")
    await eventually(lambda: desk.archived.count("Buy milk.") == 2)

"""The console's files, as HTTP sees them. `tests-integration/console` has it in a browser."""

import re

import pytest


async def test_page_may_not_be_framed_or_load_from_elsewhere(served):
    reply = await served[""].get("/")
    rules = dict(
        rule.split(" ", 1) for rule in reply.headers["content-security-policy"].split("; ")
    )
    assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
    sources = {source for allowed in rules.values() for source in allowed.split()}
    others = {source for source in sources if not source.startswith("'sha256-")}
    assert others == {"'none'", "'self'", "'script'", "blob:"}


async def test_browser_may_keep_a_file_only_under_the_url_that_this_release_gave(served):
    page = await served[""].get("/")
    [url] = re.findall(r'src="(.*main\.js)"', page.text)
    own, other = await served[""].get(f"/{url}"), await served[""].get("/console/earlier/main.js")
    assert own.headers["content-type"].startswith("text/javascript")
    assert "immutable" in own.headers["cache-control"]
    assert page.headers["cache-control"] == other.headers["cache-control"] == "no-store"


@pytest.mark.parametrize("name", ["%2e%2e/files.py", "%2e%2e%2f%2e%2e%2fapp.py", "%00", "shell"])
async def test_nothing_but_the_consoles_files_is_served(served, name):
    assert (await served[""].get(f"/console/1/{name}")).status_code == 404


async def test_list_of_approvals_can_be_cut_short_and_still_counts_all(served):
    runs = [await served.start("ada", "refund it") for _ in range(2)]
    for run in runs:
        await served.run_when("ada", run["id"], "waiting")
    listed = (await served["olga"].get("/api/approvals?limit=1")).json()
    assert (len(listed["approvals"]), listed["total"]) == (1, 2)

import json
from datetime import UTC, datetime, timedelta

import pytest

from calfkit import Agent, Pricing
from calfkit.testing import MemoryMesh, ScriptedModel
from calfkit_server.callers import Scope
from harness import eventually
from harness.served import Server


def ids(page):
    return [run["id"] for run in page["runs"]]


async def finish(served, login, prompt, status="completed", **fields):
    run = (await served.start(login, prompt, wait=True, **fields))["id"]
    await served.run_when(login, run, status)
    return run


async def test_a_caller_lists_only_their_own_runs_and_an_operator_all(served, client, get):
    made = await finish(served, "ada", "Hello", conversation="chat")
    await finish(served, "ada", "collect it", "failed", id="order-1")
    await finish(served, "bob", "Hello", id="order-1", conversation="chat")
    await finish(served, "olga", "Hello", id="order-2", conversation="chat")
    await client.agent("desk").conversation("chat").execute("Hello", correlation_id="order-3")
    await served.run_when("olga", "order-3", "completed")
    ada, bob = Scope("ada").prefix, Scope("bob").prefix
    everyones = ["order-3", "order-2", f"{bob}.order-1", f"{ada}.order-1", made]
    for login, filters, expected in [
        ("ada", {}, ["order-1", made]),
        ("ada", {"id": "order"}, ["order-1"]),
        ("ada", {"id": made[:4]}, [made]),
        ("ada", {"id": made}, [made]),
        ("ada", {"id": bob}, []),
        ("ada", {"conversation": "chat"}, [made]),
        ("ada", {"conversation": f"{bob}.chat"}, []),
        ("ada", {"status": "failed"}, ["order-1"]),
        ("ada", {"agent": "labeller"}, []),
        ("olga", {}, everyones),
        ("olga", {"mine": True}, ["order-2"]),
        ("olga", {"mine": True, "id": bob}, []),
        ("olga", {"id": "order"}, everyones[:2]),
        ("olga", {"conversation": "chat"}, everyones[:2]),
        ("olga", {"conversation": f"{bob}.chat"}, everyones[2:3]),
    ]:
        assert ids(await get(served, "runs", login, **filters)) == expected, (login, filters)
    [own] = (await get(served, "runs", "ada", status="failed"))["runs"]
    [seen] = (await get(served, "runs", status="failed"))["runs"]
    assert own["can_resume"] and "secret" not in str(own) and "secret" in seen["error"]["message"]


async def test_a_cursor_goes_on_at_another_replica_while_runs_are_added(served, replica, get):
    for number in range(4):
        await finish(served, "ada", "Hello", id=f"run-{number}")
    first = await get(served, "runs", "ada", limit=2)
    await finish(served, "ada", "Hello", id="run-4")
    second = await get(replica, "runs", "ada", limit=2, cursor=first["next"])
    assert (ids(first), ids(second)) == (["run-3", "run-2"], ["run-1", "run-0"])
    assert second["next"] is None
    assert ids(await get(served, "runs", "bob", cursor=first["next"])) == []
    since, until = second["runs"][0]["started_at"], first["runs"][0]["started_at"]
    assert ids(await get(served, "runs", "ada", since=since, until=until)) == ["run-2", "run-1"]


@pytest.mark.parametrize(
    ("query", "advice"),
    [
        ("runs?cursor=zzz", "no cursor"),
        ("runs?status=done", "completed"),
        ("runs?since=2030-01-01T00:00", "timezone"),
        ("runs?agent=two words", "node name"),
        ("runs?id=%00", "not printable"),
        ("runs?limit=501", "500"),
        ("stats?since=2999-01-01T00:00Z", "before until"),
    ],
)
async def test_a_bad_filter_is_refused(served, query, advice):
    reply = await served["olga"].get(f"/api/{query}")
    assert reply.status_code == 422 and advice in reply.json()["error"]["message"]


async def test_figures_put_each_run_in_the_bucket_where_it_began(get):
    def answer(request):
        return KeyError() if request.messages[0].content == "Fail" else "Done."

    priced = Agent("desk", model_client=ScriptedModel(answer), pricing=Pricing(3, 15))
    free = Agent("free", model_client=ScriptedModel(answer))
    began = datetime(2031, 1, 1, tzinfo=UTC)
    mesh = MemoryMesh(priced, free, now=began)
    async with mesh as client, Server(client) as served:
        await finish(served, "ada", "Hello")
        await finish(served, "ada", "Fail", "failed")
        await mesh.advance(2 * 3600)
        await finish(served, "ada", "Hello", agent="free")
        await client.agent("desk").send("Hello", correlation_id="late", delay=600)
        await client.agent("desk").send("Hello", delay=86_400)
        await mesh.advance(601)
        await served.run_when("olga", "late", "completed")
        runs = await client.runs.list()
        span = {"since": began.isoformat(), "until": (began + timedelta(hours=3)).isoformat()}
        stats = await get(served, "stats", buckets=3, **span)
        assert (await get(served, "stats"))["total"] == pytest.approx(stats["total"])
        for filters, count in [({"agent": "free"}, 1), ({"status": "waiting"}, 1)] * 2:
            assert (await get(served, "stats", **filters))["total"]["runs"] == count
        assert (await get(served, "stats", status="running"))["total"]["runs"] == 0
    counts = [(b["runs"], b["completed"], b["failed"], b["open"]) for b in stats["buckets"]]
    assert counts == [(2, 1, 1, 0), (0, 0, 0, 0), (3, 2, 0, 1)]
    assert [bucket["start"][11:16] for bucket in stats["buckets"]] == ["00:00", "01:00", "02:00"]
    total, empty = stats["total"], stats["buckets"][1]
    assert (empty["median_seconds"], empty["cost_usd"], total["unpriced_runs"]) == (None, None, 1)
    assert total["median_seconds"] < 600 <= total["p95_seconds"]
    assert total["input_tokens"] == sum(run.usage.input_tokens or 0 for run in runs) > 0
    assert total["cost_usd"] == pytest.approx(sum(run.usage.cost_usd or 0 for run in runs))


async def test_a_bulk_resume_does_the_confirmed_failures_once_and_no_others(served, shop, get):
    async def resume(runs):
        return (await served["olga"].post("/api/resumable", json={"runs": runs})).json()

    async def why_given_up():
        return (await get(served, "runs/given-up/timeline"))["runs"][0]["why_not_resumable"]

    async def has_failed_again():
        return [r for r in (await get(served, "resumable"))["runs"] if r["attempt"] == 1]

    for run in "one", "two":
        await finish(served, "olga", "collect it", "failed", id=run)
    await finish(served, "olga", "collect it", "failed", id="given-up")
    await served["olga"].post("/api/runs/given-up/cancel")
    assert await eventually(why_given_up) == "It was cancelled after it failed."
    found = await get(served, "resumable")
    assert (found["count"], found["not_resumable"]) == (2, 1)
    one, two = found["runs"]
    assert await resume([one, one]) == {"resumed": [one["id"]], "skipped": []}
    await eventually(has_failed_again)
    await finish(served, "olga", "collect it", "failed", id="unconfirmed")

    shop.is_carrier_up = True
    done = await resume([one, two, two | {"id": "unknown"}])
    assert done["resumed"] == [two["id"]]
    assert [skipped["reason"] for skipped in done["skipped"]] == [
        "It has been resumed since.",
        "The run index has nothing of it.",
    ]
    await served.run_when("olga", "two", "completed")
    assert (await resume([two]))["resumed"] == []
    assert shop.calls.count(("collect", True)) == 1
    garbled = json.dumps({"runs": [two | {"id": "\ud800"}]})
    headers = {"Content-Type": "application/json"}
    reply = await served["olga"].post("/api/resumable", content=garbled, headers=headers)
    assert reply.is_client_error

import logging
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import pytest

from calfkit import Agent, Schedule, Worker, consumer
from calfkit.models import FilePart
from calfkit.testing import MemoryMesh, ScriptedModel
from calfkit_client.client import connection_of
from calfkit_core.formats.topics import NodeTopics
from calfkit_worker.services.outbox import Outbox
from harness.control import Hold, records_in

HOUR = 3600
DAY = 24 * HOUR
START = datetime(2031, 3, 1, 0, 30, tzinfo=UTC)


def hourly(**options):
    return Schedule("digest", **{"agent": "desk", "prompt": "Sum up.", "every": HOUR} | options)


def by_cron(cron, timezone=None):
    return hourly(every=None, cron=cron, timezone=timezone)


def noting(agent):
    """Has an agent note the tick of each run that it begins, as month, day and time in UTC."""
    agent.ticks = []

    @agent.before_node
    async def note(ctx):
        if ctx.delivery_kind == "call":
            agent.ticks.append(ctx.correlation_id.partition("@")[2][5:16])

    return agent


@pytest.fixture
def desk(scripted):
    return noting(scripted("desk", lambda request: "Done."))


async def test_each_tick_prompts_the_agent_with_its_deps(scripted):
    seen = []
    desk = scripted("desk", lambda request: "Done.", publish_topic="digests")
    reader = consumer(subscribe_topics="digests", name="reader")(lambda ctx: seen.append(ctx))
    async with (mesh := MemoryMesh(desk, reader, hourly(deps={"team": "a"}), now=START)):
        await mesh.advance(2 * HOUR, patience=60)
    assert [(ctx.correlation_id, ctx.output, ctx.deps) for ctx in seen] == [
        (f"digest@2031-03-01T0{hour}:00:00Z", "Done.", {"team": "a"}) for hour in (1, 2)
    ]
    assert [[m.content for m in request.messages] for request in desk.asked] == [["Sum up."]] * 2


async def test_a_prompt_may_have_files_and_a_schedule_its_agents_name(desk):
    prompt = ["Describe.", FilePart("image/png", data=b"dots")]
    schedule = Schedule("desk", agent="desk", prompt=prompt, every=HOUR)
    async with (mesh := MemoryMesh(desk, schedule)) as client:
        await mesh.advance(HOUR)
        [call] = await records_in(client, "agent.desk.private.input")
    assert len(desk.asked) == 1
    assert b"image/png" in call.value


def test_the_test_kit_names_an_agent_that_it_lacks(caplog):
    MemoryMesh(hourly())
    assert "'digest' may call 'desk'" in caplog.text


async def test_a_tick_fires_once_however_replicas_come_and_go(desk):
    async with (mesh := MemoryMesh(desk, now=START)) as client, AsyncExitStack() as stack:
        workers = []
        for _ in range(3):
            workers.append(await stack.enter_async_context(Worker(client, [hourly()])))
            await mesh.advance(HOUR)
        for worker in workers:
            await worker.stop()
            await mesh.advance(HOUR)
    assert desk.ticks == [f"03-01T0{hour}:00" for hour in range(1, 6)]


async def test_ticks_are_skipped_while_the_last_run_goes_on(napper, caplog):
    desk, nap = napper(2.5 * HOUR)
    async with (mesh := MemoryMesh(noting(desk), nap, hourly(), now=START)):
        await mesh.advance(7 * HOUR)
    assert desk.ticks == ["03-01T01:00", "03-01T04:00", "03-01T07:00"]
    assert sum("skipped" in r.message for r in caplog.records if r.levelno >= logging.WARNING) == 2


async def test_a_cancel_ends_one_run_and_not_the_schedule(napper):
    desk, nap = napper()
    async with (mesh := MemoryMesh(noting(desk), nap, hourly(), now=START)) as client:
        await mesh.advance(2 * HOUR)
        await client.cancel("digest@2031-03-01T01:00:00Z")
        await mesh.advance(HOUR)
    assert desk.ticks == ["03-01T01:00", "03-01T03:00"]


async def test_a_cancel_frees_a_schedule_from_a_tool_that_is_down(napper):
    desk, _ = napper()
    async with (mesh := MemoryMesh(noting(desk), hourly(), now=START)) as client:
        await mesh.advance(2 * HOUR)
        await client.cancel("digest@2031-03-01T01:00:00Z")
        await mesh.advance(HOUR)
    assert desk.ticks == ["03-01T01:00", "03-01T03:00"]


async def test_a_run_that_fails_is_a_dead_letter_and_the_next_tick_fires(scripted):
    desk = noting(scripted("desk", [ValueError("Bug."), "Done."]))
    async with (mesh := MemoryMesh(desk, hourly())) as client:
        await mesh.advance(2 * HOUR)
        [letter] = await records_in(client, "calf.deadletters")
    assert len(desk.ticks) == 2
    assert b"Bug." in letter.value


async def test_the_ticks_of_an_outage_make_one_run(desk):
    async with (mesh := MemoryMesh(desk, now=START)) as client:
        async with Worker(client, [hourly()]):
            await mesh.advance(HOUR)
        await mesh.advance(3 * DAY)
        assert desk.ticks == ["03-01T01:00"]
        async with Worker(client, [hourly()]):
            await mesh.advance(HOUR)
    assert desk.ticks == ["03-01T01:00", "03-01T02:00", "03-04T02:00"]


async def test_a_run_that_ended_during_an_outage_skips_only_the_ticks_before_its_end(napper):
    desk, nap = napper(1.5 * HOUR)
    async with (mesh := MemoryMesh(noting(desk), nap, now=START)) as client:
        async with Worker(client, [hourly()]):
            await mesh.advance(HOUR)
        await mesh.advance(5 * HOUR)
        async with Worker(client, [hourly()]):
            await mesh.advance(1)
    assert desk.ticks == ["03-01T01:00", "03-01T03:00"]


@pytest.mark.parametrize("is_sent", [False, True])
async def test_a_tick_that_a_stop_cut_short_fires_once(desk, monkeypatch, is_sent):
    hold, send = Hold(), Outbox.send

    async def freeze(outbox, address, message, *key):
        is_tick = address.topic == NodeTopics.of("schedule", "digest").input
        if is_sent or not is_tick:
            await send(outbox, address, message, *key)
        if is_tick:
            await hold()

    async with (mesh := MemoryMesh(desk, now=START)) as client:
        with monkeypatch.context() as patch:
            async with Worker(client, [hourly()]):
                patch.setattr(Outbox, "send", freeze)
                await mesh.advance(0.6 * HOUR)
                assert hold.entered
        async with Worker(client, [hourly()]):
            await mesh.advance(HOUR)
    assert desk.ticks == ["03-01T01:00", "03-01T02:00"]


async def test_a_changed_rule_counts_from_its_deploy(desk):
    async with (mesh := MemoryMesh(desk, now=START)) as client:
        async with Worker(client, [by_cron("0 8 * * *")]):
            await mesh.advance(15 * HOUR)
        async with Worker(client, [by_cron("0 9 * * *")]):
            await mesh.advance(DAY)
    assert desk.ticks == ["03-01T08:00", "03-02T09:00"]


async def test_a_schedule_keeps_one_record_however_often_it_fires(desk):
    async with (mesh := MemoryMesh(desk, hourly())) as client:
        await mesh.advance(30 * HOUR)
        journal = await records_in(client, NodeTopics.of("schedule", "digest").journal)
    latest = {(record.partition, record.key): record.value or b"" for record in journal}
    assert len(desk.ticks) == 30
    assert sum(b'"ticks"' in value for value in latest.values()) <= 2  # One awaits its tombstone.


# Oslo goes from 02:00 to 03:00 on 30 March 2031, and from 03:00 back to 02:00 on 26 October.
SPRING = datetime(2031, 3, 29, tzinfo=UTC)
AUTUMN = datetime(2031, 10, 25, tzinfo=UTC)


@pytest.mark.parametrize(
    ("start", "cron", "ticks"),
    [
        (SPRING, "0 8 * * *", ["03-29T07:00", "03-30T06:00", "03-31T06:00"]),
        (AUTUMN, "0 8 * * *", ["10-25T06:00", "10-26T07:00", "10-27T07:00"]),
        (SPRING, "30 2 * * *", ["03-29T01:30", "03-30T01:00", "03-31T00:30"]),
        (AUTUMN, "30 2 * * *", ["10-25T00:30", "10-26T00:30", "10-27T01:30"]),
        (SPRING, "0 2,3 30 3 *", ["03-30T01:00"]),
    ],
)
async def test_a_time_of_day_comes_once_a_day_as_the_clocks_change(desk, start, cron, ticks):
    async with (mesh := MemoryMesh(desk, by_cron(cron, "Europe/Oslo"), now=start)):
        await mesh.advance(3 * DAY - HOUR)
    assert desk.ticks == ticks


@pytest.mark.parametrize(("eve", "day"), [(SPRING, "03-30"), (AUTUMN, "10-26")])
async def test_an_hourly_rule_keeps_its_pace_as_the_clocks_change(desk, eve, day):
    start = eve + timedelta(days=1)
    async with (mesh := MemoryMesh(desk, by_cron("30 * * * *", "Europe/Oslo"), now=start)):
        await mesh.advance(4 * HOUR)
    assert desk.ticks == [f"{day}T0{hour}:30" for hour in range(4)]


async def test_a_deploy_in_the_hour_that_comes_twice_fires_no_tick_of_the_past(desk):
    start = AUTUMN + timedelta(days=1, hours=1, minutes=10)
    async with (mesh := MemoryMesh(desk, by_cron("30 2 * * *", "Europe/Oslo"), now=start)):
        await mesh.advance(DAY + HOUR)
    assert desk.ticks == ["10-27T01:30"]


async def test_namespaces_do_not_share_a_ticks_idempotency_key():
    keys = []
    for namespace in ("staging", "live"):
        desk = Agent("desk", model_client=ScriptedModel(["Done."]))
        desk.before_node(lambda ctx: keys.append(ctx.idempotency_key))
        async with (mesh := MemoryMesh(desk, hourly(), now=START, namespace=namespace)) as client:
            await mesh.advance(HOUR, patience=60)
            topics = await connection_of(client).broker.topics()
        assert all(topic.startswith(f"{namespace}.") for topic in topics)
    assert len(set(keys)) == 2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"every": None}, "either cron= or every="),
        ({"cron": "0 8 * * *"}, "either cron= or every="),
        ({"timezone": "Europe/Oslo"}, "whatever the timezone"),
        ({"every": 0}, "at least"),
        ({"every": "60"}, "number of seconds"),
        ({"agent": "no spaces"}, "not a valid node name"),
        ({"prompt": None}, "A prompt is a string"),
        ({"deps": {"when": START}}, "deps"),
        ({"deps": ["a"]}, "deps"),
    ],
)
def test_a_bad_schedule_fails_as_it_is_declared(options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        hourly(**options)


@pytest.mark.parametrize(
    "cron",
    ["", "@daily", "0 8 * *", "0 0 8 * * *", "60 8 * * *", "0 8 30 2 *", "0 8 */31 2 1#2", 8],
)
def test_a_bad_cron_fails_as_it_is_declared(cron):
    with pytest.raises((ValueError, TypeError), match="cron"):
        by_cron(cron)


@pytest.mark.parametrize("zone", ["Europe/Olso", "Europe", "", "../etc", "+02:00", "a\0", UTC])
def test_a_bad_zone_fails_as_it_is_declared(zone):
    with pytest.raises((ValueError, TypeError), match="Europe/Oslo"):
        by_cron("0 8 * * *", zone)

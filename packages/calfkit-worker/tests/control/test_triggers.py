import pytest

from calfkit import FaultTypes, Interactive, Worker, consumer
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters, replay
from calfkit_worker.testing.broker import Member
from harness import eventually
from harness.control import output_of, pending, produce, records_in, results_in, tables_empty

INPUT = "agent.desk.private.input"


def echo(request):
    return f"Re: {request.messages[-1].content}"


@pytest.fixture
def desk_with(agent):
    def make(script=echo, prompt_from=lambda record: record.json()["body"], **options):
        topics = {"subscribe_topics": "tickets", "publish_topic": "answers"}
        return agent(script, prompt_from=prompt_from, **topics | options)

    return make


@pytest.fixture
def published():
    return []


@pytest.fixture
def sink(published):
    @consumer(subscribe_topics="answers")
    async def sink(ctx):
        published.append(ctx.fault.error_type if ctx.fault else ctx.output)

    return sink


async def file(client, *bodies):
    for body in bodies:
        await produce(client, "tickets", b'{"body": "%s"}' % str(body).encode(), b"customer")


async def dead_letters(client):
    return await eventually(lambda: read_dead_letters(connection_of(client).transport))


async def test_record_starts_a_run_whose_result_is_published(desk_with, sink, published):
    seen = []

    async def prompt_from(record):
        seen.append(record)
        return record.text()

    async with MemoryMesh(desk_with(prompt_from=prompt_from), sink) as client:
        await produce(client, "tickets", "Größe?".encode(), b"\xff\x00", [("source", b"mail")])
        await eventually(lambda: published == ["Re: Größe?"])
        [written] = await records_in(client, "tickets")
    [record] = seen
    assert (record.topic, record.key, record.headers) == (
        "tickets",
        b"\xff\x00",
        {"source": b"mail"},
    )
    for field in ("partition", "offset", "timestamp", "value"):
        assert getattr(record, field) == getattr(written, field)


@pytest.mark.parametrize(
    ("value", "prompt"),
    [
        (b'\xef\xbb\xbf{"body": "Hi"}\r\n', "Hi"),
        (b'{"body": {"order": 7}}', '{"order":7}'),
        (b'{"body": 0}', "0"),
        (b'{"kind": "call", "correlation_id": "7", "body": "Hi"}', "Hi"),
        (b'{"kind": "reply", "correlation_id": "7", "body": "Hi"}', "Hi"),
        (b'{"kind": "call", "correlation_id": "7", "frame_id": "8", "body": "Hi", "v": 3}', "Hi"),
    ],
)
async def test_records_as_other_systems_write_them(desk_with, sink, published, value, prompt):
    async with MemoryMesh(desk_with(), sink) as client:
        await produce(client, "tickets", value)
        await eventually(lambda: published)
    assert published == [f"Re: {prompt}"]


async def test_none_and_tombstones_are_skipped_and_equal_records_are_not(
    desk_with, sink, published
):
    async with MemoryMesh(desk_with(), sink, max_workers=1) as client:
        for value in (b'{"body": null}', None):
            await produce(client, "tickets", value, b"customer")
        await file(client, "Hi", "Hi")
        await eventually(lambda: published == ["Re: Hi"] * 2)
        assert await read_dead_letters(connection_of(client).transport) == []


@pytest.mark.parametrize(
    ("value", "cause"),
    [(b"{not json", "ValueError"), (b"{}", "KeyError"), (b"\xff\xfe", "UnicodeDecodeError")],
)
async def test_unreadable_record_is_kept_whole_and_holds_nothing_up(
    desk_with, sink, published, value, cause
):
    async with MemoryMesh(desk_with(), sink) as client:
        await produce(client, "tickets", value, b"customer")
        await file(client, "Next")
        [letter] = await dead_letters(client)
        await eventually(lambda: published == ["Re: Next"])
    assert (letter.record.value, letter.cause.origin.topic) == (value, "tickets")
    assert letter.cause.report.error_type == FaultTypes.DELIVERY_UNDECODABLE
    assert cause in letter.cause.report.message


async def test_dead_letter_runs_once_the_agent_can_read_it(desk_with, sink, published):
    async with MemoryMesh(sink) as client:
        async with Worker(client, [desk_with(prompt_from=None)]):
            await file(client, "Hi")
            [letter] = await dead_letters(client)
        assert "prompt_from=" in letter.cause.report.message
        async with Worker(client, [desk_with()]):
            await replay(connection_of(client).transport, letter)
            await eventually(lambda: published == ["Re: Hi"])


async def test_record_too_large_to_forward_is_reported_and_holds_nothing_up(
    desk_with, sink, published
):
    async with MemoryMesh(desk_with(), sink, max_message_bytes=10_000) as client:
        await file(client, "x" * 9850, "Next")
        [letter] = await dead_letters(client)
        await eventually(lambda: published == ["Re: Next"])
    assert (letter.cause.origin.topic, letter.cause.origin.offset) == ("tickets", 0)


async def test_fault_is_published_too(desk_with, sink, published):
    async with MemoryMesh(desk_with([KeyError("x")]), sink) as client:
        await file(client, "Hi")
        await eventually(lambda: published == [FaultTypes.EXCEPTION])


@pytest.mark.parametrize("calls", [0, 1])
async def test_fault_with_no_publish_topic_is_a_dead_letter(desk_with, refund, calls):
    script = [*[tool_call("refund", amount=1)] * calls, KeyError("x")]
    async with MemoryMesh(desk_with(script, publish_topic=None, tools=[refund]), refund) as client:
        await file(client, "Hi")
        [letter] = await dead_letters(client)
    assert letter.cause.report.exception.type == "KeyError"


async def test_clients_still_call_the_agent_by_name_or_on_its_topic(desk_with):
    async with MemoryMesh(desk_with()) as client:
        for gateway in (client.agent("desk"), client.agent(topic="tickets")):
            assert await output_of(await gateway.start("Hi")) == "Re: Hi"


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, []), ({"extra_subscribe_kwargs": {"auto_offset_reset": " Earliest"}}, ["Re: Backlog"])],
)
async def test_new_agent_starts_at_the_end_and_then_misses_nothing(
    desk_with, sink, published, options, expected
):
    async with MemoryMesh(sink, desk_with(name="other", publish_topic=None)) as client:
        await file(client, "Backlog")
        async with Worker(client, [desk_with()], **options):
            pass
        await file(client, "While down")
        async with Worker(client, [desk_with()], **options):
            await eventually(lambda: "Re: While down" in published)
    assert published == [*expected, "Re: While down"]


async def test_each_agent_on_a_topic_gets_every_record_and_replicas_share_them(
    desk_with, sink, published
):
    other = desk_with(lambda request: "Other.", name="other")
    async with (
        MemoryMesh(sink) as client,
        Worker(client, [desk_with(), other], group_id="shared"),
        Worker(client, [desk_with()], group_id="shared"),
    ):
        for n in range(8):
            await produce(client, "tickets", b'{"body": "%d"}' % n, b"%d" % n)
        await eventually(lambda: len(published) >= 16)
    assert sorted(published) == ["Other."] * 8 + [f"Re: {n}" for n in range(8)]


async def test_record_forwarded_twice_runs_once(desk_with, sink, published, monkeypatch):
    async def lost(self, offsets):
        return True

    desk = desk_with()
    async with MemoryMesh(sink) as client:
        async with Worker(client, [desk]):
            with monkeypatch.context() as patch:
                patch.setattr(Member, "commit", lost)
                await file(client, "Once")
                await eventually(lambda: published)
        async with Worker(client, [desk]):
            await file(client, "Next")
            await eventually(lambda: "Re: Next" in published)
            assert len(await records_in(client, INPUT)) == 3
    assert (published, len(desk.requests)) == (["Re: Once", "Re: Next"], 2)


async def test_backlog_stays_on_its_topic_while_the_runs_are_stuck(
    desk_with, refund, sink, published, monkeypatch
):
    monkeypatch.setattr("calfkit_worker.runtime.hosted_node.HostedNode.buffer_size", 8)
    monkeypatch.setattr("calfkit_worker.triggers.forwarder._SLICE", 4)

    def script(request):
        direct = request.messages[0].content == "Direct"
        return "Over." if direct or results_in(request) else tool_call("refund", amount=1)

    desk = desk_with(script, tools=[refund], ordered=False)
    async with MemoryMesh(desk, sink) as client:
        await file(client, *range(60))
        await eventually(lambda: len(desk.requests) >= 8)
        for _ in range(20):
            assert await output_of(await client.agent("desk").start("Direct")) == "Over."
        assert len(await records_in(client, INPUT)) - 20 <= 8 + 2 * 4
        async with Worker(client, [refund]):
            await eventually(lambda: len(published) == 20 + 60)


async def test_runs_that_wait_for_a_person_do_not_hold_the_topic_back_and_can_be_cancelled(
    desk_with, refund, sink, published, monkeypatch
):
    monkeypatch.setattr("calfkit_worker.runtime.hosted_node.HostedNode.buffer_size", 2)
    monkeypatch.setattr("calfkit_worker.triggers.forwarder._SLICE", 2)
    desk = desk_with(
        lambda _: tool_call("refund", amount=1),
        tools=[refund],
        permission=Interactive(),
        ordered=False,
    )
    async with MemoryMesh(desk, sink) as client:
        await file(client, *range(8))
        waiting = await pending(client, 8)
        await client.cancel(waiting[0].correlation_id)
        await eventually(lambda: published == [FaultTypes.RUN_CANCELLED])
        assert await client.approvals.list() == waiting[1:]


@pytest.mark.parametrize("publish_topic", [None, "answers"])
@pytest.mark.parametrize("step", ["first", "later"])
async def test_cancelled_run_is_no_dead_letter(desk_with, slow, hold, step, publish_topic):
    turn = hold.then("Late.") if step == "first" else tool_call("slow")
    runs = []
    desk = desk_with([turn], tools=[slow], publish_topic=publish_topic)
    desk.before_node(lambda ctx: runs.append(ctx.correlation_id))
    async with MemoryMesh(desk, slow) as client:
        await file(client, "Help.")
        await hold.reached()
        await client.cancel(runs[0])
        await tables_empty(client)
        assert hold.cancelled == 1
        assert await read_dead_letters(connection_of(client).transport) == []


def test_mistakes_are_refused_when_the_agent_is_made(desk_with):
    with pytest.raises(ValueError, match="subscribe_topics"):
        desk_with(subscribe_topics=None)
    with pytest.raises(TypeError, match="function of a record"):
        desk_with(prompt_from="body")

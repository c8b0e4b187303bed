import pytest

from calfkit import FaultTypes, Worker
from calfkit_core.formats import wire
from calfkit_core.formats.topics import DEAD_LETTERS
from calfkit_worker.runtime import host
from calfkit_worker.services import control
from calfkit_worker.services.outbox import Outbox
from calfkit_worker.store import marks
from harness import eventually
from harness.control import Hold, output_of

INPUT = "agent.desk.private.input"


@pytest.fixture
def forgetful(monkeypatch, live):
    """An agent forgets a run at once, and `pay` does not. Gives a wait for that."""
    monkeypatch.setattr(marks, "WINDOWS", marks.Windows(usual=-1, slack=0))
    return lambda: eventually(lambda: len(live("calf.journal.desk")) == 3)


async def test_a_correlation_id_used_after_the_window_is_a_new_run(client, desk, keys, forgetful):
    async with Worker(client, desk()):
        for _ in range(2):
            result = await client.agent("desk").execute("Pay.", correlation_id="order", timeout=30)
            assert result.output == "Done."
            await forgetful()
    assert len(set(keys)) == 2


async def test_a_call_repeated_after_the_window_ends_without_paying_again(
    broker, client, desk, keys, forgetful
):
    def replies():
        messages = [wire.decode(record.value) for record in broker.logs[inbox, 0].records]
        return [message for message in messages if message.kind == "reply"]

    async with Worker(client, desk()):
        await client.agent("desk").execute("Pay.")
        await forgetful()
        [record] = broker.logs[INPUT, 0].records
        inbox = wire.decode(record.value).inbox
        broker.append((INPUT, 0), record.key, record.value)
        await eventually(lambda: len(replies()) == 2)
    assert replies()[1].report.error_type == FaultTypes.RUN_DUPLICATE
    assert len(keys) == 1


async def test_a_cancelled_run_that_nobody_awaits_is_no_dead_letter(broker, client, desk, live):
    nodes = desk()
    async with Worker(client, nodes):
        pass
    await client.cancel("unheard")
    call = wire.CallMessage(correlation_id="unheard", frame_id="root", body="Pay.")
    broker.append((INPUT, 0), b"unheard", call.encode())
    async with Worker(client, nodes):
        await eventually(lambda: not live("calf.cancellations"))
    assert not live(DEAD_LETTERS)


async def test_a_journaled_step_goes_on_when_retention_has_removed_its_input(
    broker, client, desk, keys, monkeypatch
):
    hold = Hold()
    monkeypatch.setattr(control, "SWEEP_INTERVAL", 0.01)
    with monkeypatch.context() as patch:
        patch.setattr(host, "DRAIN_SECONDS", 0)
        patch.setattr(Outbox, "call", lambda *args: hold())
        async with Worker(client, desk()):
            handle = await client.agent("desk").start("Pay.")
            await hold.reached()
    broker.logs[INPUT, 0].records.clear()
    async with Worker(client, desk()):
        assert await output_of(handle) == "Done."
    assert len(keys) == 1


async def test_a_start_is_recognised_however_many_runs_came_between(
    client, desk, keys, monkeypatch
):
    monkeypatch.setattr(marks, "WINDOWS", marks.Windows(latest=2, slack=0))
    async with Worker(client, desk()):
        for name in ["first", *"abcdefgh", "first"]:
            await client.agent("desk").execute("Pay.", correlation_id=name, timeout=30)
    assert len(keys) == 9


async def test_a_start_is_forgotten_after_a_day(broker, client, desk, keys):
    async with Worker(client, desk()):
        await client.agent("desk").execute("Pay.", correlation_id="order", timeout=30)
        then = broker.now()
        for hours, payments in (23, 2), (25, 4):
            broker.now = lambda hours=hours: then + hours * 3600
            await client.agent("desk").execute("Pay.", timeout=30)
            await client.agent("desk").execute("Pay.", correlation_id="order", timeout=30)
            assert len(keys) == payments

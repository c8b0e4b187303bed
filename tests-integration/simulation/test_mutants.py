"""Breaks each promise on purpose, in this process only, to show that the simulation notices."""

from copy import copy
from types import SimpleNamespace

import pytest

from calfkit import Allow
from calfkit_core.formats.wire import Address, Decision, SignalMessage
from calfkit_core.ids import derive_id, new_id
from calfkit_worker.contract.node import node_of
from calfkit_worker.engine.entries import Ending, Position
from calfkit_worker.engine.frame import Frame, state_change
from calfkit_worker.runtime.sender import Sender
from calfkit_worker.services.control import RunControl
from calfkit_worker.services.outbox import Outbox
from calfkit_worker.steps import draft, resuming, step
from calfkit_worker.store import fenced_log
from calfkit_worker.store.fenced_log import FencedLog
from calfkit_worker.store.frames import OpenFrames
from calfkit_worker.store.journal import Journal
from calfkit_worker.store.offsets import OffsetTracker
from calfkit_worker.waits.cancels import Cancels
from calfkit_worker.waits.ticker import Ticker
from simulation import nodes
from simulation.world import simulate

MUTANTS = {}
LIKELY_SEEDS = {
    "resume_every_call_of_a_batch": 11,
    "ignore_other_writers": 19,
    "remember_only_the_finished_prefix": 6,
    "let_a_stale_owners_entry_win_in_a_replay": 115,
    "repeat_what_is_not_safe_to": 5,
    "hide_cancels_from_tools": 373,
    "let_an_overdue_timer_overtake_a_reply": 7,
    "forget_retries_in_a_replay": 14,
    "ignore_a_delay": 15,
    "wake_at_once_in_a_replay": 126,
    "forget_sleeps_in_a_replay": 41,
    "let_a_resume_repeat_what_may_have_acted": 107,
    "take_a_fault_from_before_the_resume": 10,
    "index_a_step_only_the_first_time": 32,
}
"""Where each of the rarer ones was last caught, which only shortens the search."""


def caught_by(*checks):
    return lambda mutant: MUTANTS.setdefault(mutant, checks) and mutant


@caught_by("write ahead")
def send_before_the_entry_is_acknowledged(patch):
    async def write(self, frame, entry):
        keys = self._log.add(value := entry.encode())
        self.flush_soon()
        frame.apply(entry)
        self.frames.note_step(frame, entry.step, keys, value)

    patch(Journal, "write", write)


@caught_by("every run ends")
def finish_an_input_as_it_starts(patch):
    patch(OffsetTracker, "start", OffsetTracker.finish)


@caught_by("never decide twice")
def decide_a_redelivered_input_again(patch):
    reopen = Journal._reopen

    def without_the_unsent(self, frame_id):
        last = self.frames.replay(frame_id).unsent
        if not self._first_offsets[last.source[0]].is_finished(last.source[1]):
            delete = "DELETE FROM entries WHERE frame = ? AND step = ?"
            self._scratch.execute(delete, [frame_id, last.step])
            if last.step == 0:
                return
        reopen(self, frame_id)

    patch(Journal, "_reopen", without_the_unsent)


@caught_by("derived identity")
def leave_the_step_out_of_a_calls_identity(patch):
    patch(Frame, "callee_id", lambda self, node, _, at: derive_id(node, self.call.frame_id, at))


@caught_by("derived identity")
def give_each_sending_a_fresh_identity(patch):
    send = Outbox.call

    def afresh(self, node, address, call):
        return send(self, node, address, call.model_copy(update={"frame_id": new_id()}))

    patch(Outbox, "call", afresh)


@caught_by("repeat only what was in flight")
def remember_only_the_finished_prefix(patch):
    restore = Journal.restore

    async def without_marks(self, *args):
        await restore(self, *args)
        self._scratch.execute("DELETE FROM marks")

    patch(Journal, "restore", without_marks)
    patch(OffsetTracker, "position", lambda self: Position(next=self.resume_at))


@caught_by("no fork")
def ignore_other_writers(patch):
    async def check(self, offsets):
        pass

    patch(FencedLog, "_check", check)


@caught_by("no fork")
def let_a_stale_owners_entry_win_in_a_replay(patch):
    add_entry = OpenFrames.add_entry

    def first_wins(self, frame_id, step, keys, value):
        query = "SELECT value FROM entries WHERE frame = ? AND step = ?"
        add_entry(self, frame_id, step, keys, *self._column(query, frame_id, step) or [value])

    patch(fenced_log, "_rule_of_newest_seal", lambda found, epoch: lambda name: not name.is_seal)
    patch(OpenFrames, "add_entry", first_wins)


@caught_by("linear cost")
def journal_the_whole_history_in_each_step(patch):
    def snapshot(frame, state, inherits):
        return state_change(Frame(frame.call, extras=frame.extras), state, inherits) | {"keep": 0}

    patch(draft, "state_change", snapshot)


@caught_by("journals stay small")
def write_no_tombstones(patch):
    patch(FencedLog, "supersede", lambda self, keys: None)


@caught_by("every run ends")
def send_no_faults(patch):
    reply = Outbox.reply

    async def only_success(self, node, address, message, *key):
        if not message.report:
            await reply(self, node, address, message, *key)

    patch(Outbox, "reply", only_success)


@caught_by("at most once")
def repeat_what_is_not_safe_to(patch):
    patch(node_of(nodes.pay), "repeat_safe", True)


@caught_by("only if approved")
def take_any_decision_for_an_approval(patch):
    patch(Decision, "verdict", Allow())


@caught_by("tables end empty")
def keep_cancels_for_ever(patch):
    patch(RunControl, "forget_cancel", lambda self, run: None)


@caught_by("no start after a cancel")
def hide_cancels_from_tools(patch):
    is_cancelled = Cancels.is_cancelled

    def only_for_callers(self, run):
        return is_cancelled(self, run) and not self._waker.node.is_leaf

    patch(Cancels, "is_cancelled", only_for_callers)


@caught_by("an answer in time counts")
def let_an_overdue_timer_overtake_a_reply(patch):
    receive = step.Step._receive

    async def timers_first(self, message):
        now = self.step_state.services.now()
        if message and self._frame.expired(now):
            message = SignalMessage(correlation_id=message.correlation_id, frame_id="", at=now)
        await receive(self, message)

    patch(step.Step, "_receive", timers_first)


@caught_by("a retry waits its time")
def retry_at_once(patch):
    apply = Frame.apply

    def without_the_wait(self, entry):
        apply(self, entry)
        self.retry = self.retry and self.retry.model_copy(update={"due": 1})

    patch(Frame, "apply", without_the_wait)


def forget_timers_in_a_replay(patch, is_forgotten):
    reopen = Journal._reopen

    def without_the_timer(self, frame_id):
        reopen(self, frame_id)
        if is_forgotten(self.frames.replay(frame_id)):
            self.frames.set_due(frame_id, "retry", None)
            self.frames.set_due(frame_id, "due", None)

    patch(Journal, "_reopen", without_the_timer)


@caught_by("every run ends")
def forget_retries_in_a_replay(patch):
    forget_timers_in_a_replay(patch, lambda frame: frame.retry)


@caught_by("a wait takes its time")
def ignore_a_delay(patch):
    patch(Frame, "is_early", lambda self, now: False)


@caught_by("a wait takes its time")
def wake_at_once_in_a_replay(patch):
    replay = OpenFrames.replay

    def without_the_wait(self, frame_id):
        frame = replay(self, frame_id)
        frame.sleep = frame.sleep and frame.sleep.model_copy(update={"until": 1})
        return frame

    patch(OpenFrames, "replay", without_the_wait)


@caught_by("every run ends")
def forget_sleeps_in_a_replay(patch):
    forget_timers_in_a_replay(patch, lambda frame: frame.sleep)


@caught_by("one tick at a time", "no tick is lost")
def begin_a_schedule_anew_at_each_restore(patch):
    restore = Journal.restore

    async def without_ticks(self, *args):
        await restore(self, *args)
        self.ticks = None

    patch(Journal, "restore", without_ticks)


@caught_by("one tick at a time")
def fire_while_the_last_tick_runs(patch):
    async def send_and_go_on(self, call):
        await self._waker.outbox.send(Address(topic=self._waker.node.topics.input), call)
        self._end(0)

    patch(Ticker, "_follow", send_and_go_on)


@caught_by("key order")
def let_a_key_go_after_the_first_step(patch):
    patch(Frame, "has_left_key", property(lambda self: self.has_ended or self.has_run))


@caught_by("key order")
def forget_who_holds_a_records_key_in_a_replay(patch):
    restore = Journal.restore

    async def without_holders(self, *args):
        await restore(self, *args)
        self.keys._store_alone()
        self._scratch.execute("DELETE FROM key_queues WHERE NOT waits")

    patch(Journal, "restore", without_holders)


@caught_by("only as approved")
def send_the_models_arguments_after_an_edit(patch):
    apply = Frame.apply
    patch(
        Frame, "apply", lambda self, entry: apply(self, entry.model_copy(update={"edited": None}))
    )


@caught_by("write ahead")
def defer_a_call_without_an_entry(patch):
    patch(Ending, "passes_on", property(lambda self: bool(self.handoff)))


@caught_by("resume only what failed")
def resume_every_call_of_a_batch(patch):
    to_repeat = resuming._to_repeat
    patch(resuming, "_to_repeat", lambda frame: dict.fromkeys(frame.terms) | to_repeat(frame))


@caught_by("at most once")
def let_a_resume_repeat_what_may_have_acted(patch):
    retire = Journal.retire
    patch(Journal, "retire", lambda self, frame, **_: retire(self, frame, may_have_acted=False))


@caught_by("a fault of this attempt")
def take_a_fault_from_before_the_resume(patch):
    patch(Frame, "is_answered_by", lambda self, reply: reply.call_id in self.sent)


@caught_by("the index is true")
def index_a_step_only_the_first_time(patch):
    send = Sender.send

    async def without_rows_in_a_replay(self, *args, first_time):
        sender = copy(self)
        if not first_time:
            sender._indexer = SimpleNamespace(tell_of=lambda *args: [])
        await send(sender, *args, first_time=first_time)

    patch(Sender, "send", without_rows_in_a_replay)


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.__name__)
def test_the_simulation_catches(mutant, monkeypatch):
    mutant(monkeypatch.setattr)
    for seed in [LIKELY_SEEDS.get(mutant.__name__, 0), *range(1000)]:
        problems = [each for each in simulate(seed).problems if each.startswith(MUTANTS[mutant])]
        if problems:
            break
    assert problems
    print(f"{mutant.__name__}: seed {seed}: {problems[0]}")
    monkeypatch.undo()
    assert not simulate(seed).problems

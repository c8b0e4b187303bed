"""Watches every write and every piece of user code, and says when a promise is broken."""

import asyncio
import json
from collections import Counter
from dataclasses import dataclass, field
from math import inf

from calfkit import FaultTypes
from calfkit_core.formats import topics
from calfkit_core.formats.run_rows import EXCERPT_HEADER
from simulation.journals import LEAVES, Journals, handoff_of, turns_in
from simulation.ticks import SCHEDULE, Ticks

_COST_A_PARTITION = ("crash", "failed start", "stall", "cut off", "late retry")
_REFUSALS = (FaultTypes.RUN_DUPLICATE, FaultTypes.RUN_NOT_RESUMABLE)
_TRIAGE = topics.agent_input("triage")


@dataclass
class Run:
    deadline: float | None
    will_cancel: bool
    recovers: bool
    delay: float | None = None
    not_before: float | None = None
    key: bytes | None = None
    follows: list["Run"] = field(default_factory=list)
    """Those of the earlier records with its key."""
    earliest_deadline: float | None = None
    cancel_asked: bool = False
    cancel_landed: float | None = None
    was_refused: bool = False
    is_resumed: bool = False
    outcomes: dict[int, tuple] = field(default_factory=dict)
    """Of its start, and of each resume."""
    reply_is_due: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def outcome(self):
        return self.outcomes[max(self.outcomes)] if self.outcomes else None


@dataclass
class Turn:
    node: str
    run: str
    place: tuple[str, int]
    calls: list[str] = field(default_factory=list)


@dataclass
class PlannedCall:
    kind: str
    run: str
    fate: str | None = None
    asks: str | None = None
    frame: str | None = None
    attempt: int = 0
    deadline: float | None = None
    first_deadline: float | None = None
    fates_met: list[str | None] = field(default_factory=list)
    sent_after_cancel: bool = False
    answered_at: float | None = None
    """When the first reply landed, if that was a success."""
    heard_in: int | None = None
    """The attempt in which a success landed before the call's deadline, and before any fault."""
    results: list[str] = field(default_factory=list)
    """One for each time that it began to run."""
    wakes: dict[str, float] = field(default_factory=dict)
    """When each result that was given for later is due."""
    approval_expires: float | None = None
    verdict: str | None = None
    """The first decision in the log."""
    is_asked_again: bool = False
    """Its run failed before a decision took effect, and has been resumed."""
    is_edited: bool = False
    """Whoever allows it lowers its amount."""
    token: str | None = None

    def has_given(self, result):
        place = self.results.index(result)
        fate = self.fates_met[place]
        return fate in (None, "sleep", "defer") or (fate == "flake" and place > 0)


class Ledger:
    def __init__(self, now, trace):
        self.problems = []
        self.seen = Counter()
        self.runs, self.turns, self.calls = {}, {}, {}
        self.journals = Journals(self)
        self.ticks = Ticks(self, now)
        self._now, self._trace = now, trace
        self._acted = {}
        self._contents = {}
        self._answers = {}
        self._attempt_of_report = {}
        self._approvals = {}
        self._copies = set()

    def check(self, holds, promise, detail=""):
        if not holds:
            self.problems.append(f"{promise}: {detail} (at {self._now():.3f})")
            self._trace("BROKEN", promise, detail)

    def plan(self, turn, kind, fate=None, asks=None):
        calls = self.turns[turn].calls
        calls.append(call := f"{turn}.{len(calls)}")
        self.calls[call] = PlannedCall(kind, self.turns[turn].run, fate, asks)
        self.calls[call].is_edited = bool(asks) and len(self.calls) % 2 == 0
        return call

    # User code.

    def on_try(self, host, frame):
        too_soon = self.journals.must_wait(host, frame, self._now())
        self.check(not too_soon, "a retry waits its time", frame)

    def on_turn(self, host, node, run, frame, past, results):
        name, place = f"t{len(self.turns)}", (frame, len(past))
        self._trace(host.name, "decides", name, node, run, place, results)
        self.seen["step repeated"] += any(turn.place == place for turn in self.turns.values())
        self.turns[name] = Turn(node, run, place)
        self.check((self.runs[run].not_before or 0) <= self._now(), "a wait takes its time", run)
        self.check(all(each.outcomes for each in self.runs[run].follows), "key order", run)
        self.seen["delayed start"] += bool(self.runs[run].delay)
        known = self.journals.has_told(host, place)
        self.check(not known, "never decide twice", f"{name} decides {place} again")
        for earlier in past:
            self._act_on(earlier)
        expected = self.turns[past[-1]].calls if past else []
        self.check(list(results) == expected, "right results", f"{name} got {results}")
        for call, result in results.items():
            self._check_result(call, result)
        return name

    def on_tool(self, host, tool, name, ctx, amount):
        call = self.calls[name]
        self._trace(host.name, "runs", tool, name, call.fate)
        self.seen["tool repeated"] += bool(call.results)
        self.check(ctx.idempotency_key == call.frame, "derived identity", name)
        self.on_try(host, call.frame)
        only_raised = set(call.fates_met) <= {"raise"} and len(call.results) <= call.attempt
        self.check(tool != "pay" or only_raised, "at most once", f"{name} paid twice")
        self.check(not call.asks or call.verdict == "allow", "only if approved", name)
        self.check(amount == (80 if call.is_edited else 800), "only as approved", name)
        self.check(not self._must_know_of_cancel(host, call), "no start after a cancel", name)
        kills = call.fates_met.count("poison")
        allowed = (4 if self.seen["crowd"] else 3) * (call.attempt + 1)
        self.check(call.fate != "poison" or kills < allowed, "three attempts", name)
        late = call.deadline and call.deadline < self._now()
        self.check(not late, "no late start", name)
        known = self.journals.has_told(host, (call.frame, call.attempt))
        self.check(not known, "repeat only what was in flight", f"{name} had finished")
        self.check(call.heard_in in (None, call.attempt), "resume only what failed", name)
        call.fates_met.append(call.fate)
        call.results.append(f"{name} run {len(call.results)}")
        return call.results[-1]

    def _must_know_of_cancel(self, host, call):
        """A running worker's view of the table may lag, but not for a tool such as `pay`."""
        run = self.runs[call.run]
        if call.kind == "pay" and call.sent_after_cancel:
            return True
        was_down = run.cancel_landed and run.cancel_landed < host.born
        obeyed = run.outcome in (None, ("fault", FaultTypes.RUN_CANCELLED))
        return was_down and obeyed and not call.results

    def _check_result(self, name, result):
        call = self.calls[name]
        word_of_edit, _, result = result.rpartition("\n")
        was_edited = call.is_edited and call.frame is not None
        self.check(('"amount":80}' in word_of_edit) == was_edited, "only as approved", name)
        self.seen["edited"] += was_edited
        if result.startswith("failed "):
            fault = result.removeprefix("failed ")
            right = fault != FaultTypes.RUN_CANCELLED and self._explains(fault, call.run, [call])
            self.seen[f"recovered from {fault}"] += 1
            in_time = call.answered_at and call.answered_at < (call.deadline or 0)
            self.check(not in_time, "an answer in time counts", name)
        elif result.startswith("The call was denied"):
            right = call.verdict == "deny" and not call.results
            self.seen["approval timed out" if "in time" in result else "denied"] += 1
        elif "is reachable" in result or "not valid" in result:
            right = call.kind in ("consult", "handoff") and call.frame is None
        elif call.kind == "consult":
            right = self._answers.get(call.frame) == result
            self.seen["consult"] += 1
        else:
            right = result in call.results and call.has_given(result)
            self.seen["outside answer"] += bool(call.token)
            self.seen["approved"] += bool(call.asks)
            self.seen["reply beat an overdue timer"] += (call.deadline or inf) < self._now()
        self.check(right, "right results", f"{name} gave {result!r}: {call}")

    def _explains(self, fault, run, calls):
        """Whether this run, with these calls, had reason to meet this fault."""
        if any(call.kind == "consult" for call in calls):
            calls = [call for call in self.calls.values() if call.run == run]
        due = [self.runs[run].earliest_deadline, *(call.first_deadline for call in calls)]
        return {
            FaultTypes.FAULT_GROUP: len(calls) > 1,
            FaultTypes.EXCEPTION: self.runs[run].was_refused
            or any("raise" in call.fates_met for call in calls),
            FaultTypes.RUN_NOT_RESUMABLE: self.runs[run].cancel_asked,
            FaultTypes.RUN_CANCELLED: self.runs[run].cancel_asked,
            FaultTypes.DEADLINE_EXCEEDED: any(at and at <= self._now() + 1e-6 for at in due),
            FaultTypes.DELIVERY_INTERRUPTED: any(c.kind == "pay" and c.frame for c in calls),
            FaultTypes.DELIVERY_ABANDONED: any("poison" in c.fates_met for c in calls)
            or any(self.seen[mishap] for mishap in _COST_A_PARTITION),
        }.get(fault, False)

    # What a process sends.

    def on_send(self, host, target, value):
        self.journals.on_send(host, target, value)
        if value is None or target.topic in (_TRIAGE, topics.DEAD_LETTERS, *topics.RUN_INDEX):
            return
        message = json.loads(value)
        kind, emitter = message.get("kind"), message.get("emitter_node_id")
        if message.get("report", {}).get("error_type") in _REFUSALS:
            self.seen["repeated call refused"] += 1  # `_explains` sees to it that nobody heeds it.
        elif kind == "request":
            name = message["request"]["detail"]["args"]["call"]
            self._approvals[message["request"]["id"]] = self.calls[name]
            self.calls[name].approval_expires = message.get("expires")
            self.check(message["request"]["id"] in self.journals.outputs, "write ahead", name)
            self._act_on(name.partition(".")[0])
        elif kind == "signal" and (notice := message.get("deferred")):
            promised = "reply", notice["call_id"], notice.get("attempt", 0)
            self.check(promised in self.journals.outputs, "write ahead", promised)
        elif kind == "call" and not emitter:
            self._on_start(message)
        elif kind == "call" and emitter == SCHEDULE.name:
            promised = kind, message["frame_id"], 0
            self.check(promised in self.journals.outputs, "write ahead", promised)
        elif kind == "reply" and emitter in LEAVES and "report" not in message:
            result = message["parts"][0]["text"]
            wakes = self.calls[result.split()[0]].wakes.get(result, 0)
            self.check(wakes <= self._now(), "a wait takes its time", result)
            self.seen["woke"] += bool(wakes)
        elif kind in ("call", "reply") and emitter not in LEAVES and ".output" not in target.topic:
            self._on_output(message, value)

    def _on_start(self, call):
        if (name := call["correlation_id"]) not in self.runs:
            self.runs[name] = Run(None, False, True)
            self.ticks.on_fired(name)
        run = self.runs[name]
        # Of two starts, the one that was made first may be sent last, and yet land first.
        deadlines = run.earliest_deadline, call.get("deadline")
        run.earliest_deadline = min(filter(None, deadlines), default=None)
        run.not_before = min(filter(None, [run.not_before, call.get("not_before")]), default=None)

    def _on_output(self, message, value):
        kind, attempt = message["kind"], message.get("attempt", 0)
        if message.get("resumes"):
            self.seen["peer resumed"] += 1
            promised = kind, message["reply_to"]["call_id"], attempt
            return self.check(promised in self.journals.outputs, "write ahead", promised)
        identity = kind, message["frame_id" if kind == "call" else "call_id"], attempt
        handoff = kind == "call" and "body" not in message
        promised = handoff_of(message["emitter_node_id"], message) if handoff else identity
        self.check(promised in self.journals.outputs, "write ahead", identity)
        content = {k: each for k, each in message.items() if k not in ("trace", "first_sent")}
        first = self._contents.setdefault(identity, content)
        self.check(first == content, "no fork", f"two versions of {identity}")
        for turn in turns_in(value):
            self._act_on(turn)
        if handoff:
            self.seen["handoff"] += 1
            frame = self._contents.setdefault(promised, identity)
            self.check(frame == identity, "derived identity", "a handoff has two frames")
        elif kind == "call":
            body = message["body"]
            call = self.calls[body if isinstance(body, str) else body["args"]["call"]]
            self.check(call.frame in (None, identity[1]), "derived identity", body)
            twin = self._contents.setdefault(("callee", identity[1]), call)
            self.check(twin is call, "derived identity", f"{body} has the id of another call")
            if attempt > call.attempt:
                self.seen["call resumed"] += 1
                call.attempt, call.answered_at = attempt, None
            if attempt == call.attempt:
                call.frame, call.deadline = identity[1], message.get("deadline")
                call.first_deadline = call.first_deadline or call.deadline
        elif "report" not in message:
            self._answers[identity[1]] = answer = message["parts"][0]["text"]
            turn = self.turns[answer]
            right = turn.run == message["correlation_id"] and not turn.calls
            self.check(right, "right results", f"{answer} answers {identity}")
        return None

    def _act_on(self, name):
        first = self._acted.setdefault(self.turns[name].place, name)
        self.check(first == name, "no fork", f"{first} and {name} both took effect")

    # What the broker takes.

    def on_landed(self, host, partition, offset, key, value, headers):
        if value is None or partition.topic in topics.RUN_INDEX or EXCERPT_HEADER in dict(headers):
            return
        if partition.topic.startswith(topics.JOURNAL):
            self.journals.on_landed(host, partition, offset, key, value)
        elif partition.topic == topics.CANCELLATIONS:
            run = self.runs[key.decode()]
            run.cancel_landed = run.cancel_landed or self._now()
        elif partition.topic == topics.DEAD_LETTERS:
            self.seen["dead letter"] += 1
        elif partition.topic == _TRIAGE:
            self.seen["trigger copied twice"] += (copy := headers[-1]) in self._copies
            self._copies.add(copy)
        elif partition.topic not in (
            topics.AGENTS,
            topics.CAPABILITIES,
            topics.BOOKMARKS,
            topics.CONVERSATIONS,
            topics.TOKEN_KEYS,
        ):
            self._on_message(partition.topic, json.loads(value))

    def _on_message(self, topic, message):
        kind = message["kind"]
        if kind == "decision":
            call = self._approvals[message["approval_id"]]
            if call.is_asked_again:
                call.verdict, call.is_asked_again = None, False
            self.seen["rival decision"] += call.verdict not in (None, *message["decision"])
            call.verdict = call.verdict or next(iter(message["decision"]))
        elif kind == "call" and topic == "tool.pay.input":
            call = self.calls[message["body"]["args"]["call"]]
            if self._contents.setdefault(("landed", call.frame), message) is message:
                call.sent_after_cancel = bool(self.runs[call.run].cancel_landed)
        elif kind == "reply" and topic.endswith(".return"):
            self._on_answer(message)
        elif kind == "duplicate":
            self.seen["start joined"] += 1
        elif kind == "reply" and topic.startswith("inbox"):
            self.on_outcome(message)

    def on_answer_journaled(self, call_id, answer):
        call = next((c for c in self.calls.values() if c.frame == call_id), None)
        attempt = self._attempt_of_report.get(answer.get("report", {}).get("report_id"))
        is_stale = call and attempt is not None and attempt.get(call_id, inf) < call.attempt
        self.check(not is_stale, "a fault of this attempt", call_id)

    def _on_answer(self, reply):
        call = next((c for c in self.calls.values() if c.frame == reply["call_id"]), None)
        attempt = reply.get("attempt", 0)
        is_first = self._contents.setdefault(("answer", reply["call_id"], attempt), reply) is reply
        if report := reply.get("report"):
            # A fault that a resume could not fix is passed on again, under the later attempt.
            attempts = self._attempt_of_report.setdefault(report["report_id"], {})
            attempts[reply["call_id"]] = max(attempt, attempts.get(reply["call_id"], 0))
        self.seen["reply to an earlier attempt"] += bool(call and attempt < call.attempt)
        if call and is_first and "report" not in reply and attempt == call.attempt:
            call.answered_at = self._now()
            if self._now() < (call.deadline or inf) - 1e-6:
                call.heard_in = attempt
            self.seen["reply after its timeout"] += (call.deadline or inf) < self._now()
            self.seen["reply after a cancel"] += bool(self.runs[call.run].cancel_landed)

    def on_outcome(self, reply):
        name, report = reply["correlation_id"], reply.get("report")
        run, calls = self.runs[name], [c for c in self.calls.values() if c.run == name]
        outcome = ("fault", report["error_type"]) if report else ("ok", reply["parts"][0]["text"])
        attempt, ending = reply.get("attempt", 0), outcome[1] if report else "success"
        self.seen["outcome sent again" if attempt in run.outcomes else f"ended in {ending}"] += 1
        self.seen["resumed to success"] += bool(attempt and not report)
        first = run.outcomes.setdefault(attempt, outcome)
        self.check(first == outcome, "one outcome", f"{first}, {outcome}")
        self.seen["cancel lost the race"] += bool(run.cancel_landed and not report)
        reports = [report] if report else []
        for each in reports:
            reports += each["causes"] if each["error_type"] == FaultTypes.FAULT_GROUP else []
            self.check(self._explains(each["error_type"], name, calls), "right outcome", each)

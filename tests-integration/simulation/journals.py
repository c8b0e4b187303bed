"""What the journals have been told, read from their bytes as they land."""

import asyncio
import json
import re
from collections import defaultdict

from calfkit_core.formats.topics import RUN_STEPS, NodeTopics

LEAVES = ("lookup", "quote", "pay")


def turns_in(data):
    return [name.decode() for name in re.findall(rb'"(t\d+)(?:\.\d+)?\\?"', data)]


def handoff_of(node, call):
    return "handoff", node, call["correlation_id"], call["reply_to"].get("call_id")


def _call_of_row(target, value):
    row = json.loads(value) if target.topic == RUN_STEPS else {}
    return row["call_id"] if row.get("node") in LEAVES else None


class Journals:
    """A value counts here if it lands before the next claim, or else once a seal takes it over."""

    def __init__(self, ledger):
        self.outputs = set()
        """The calls, replies and approvals that an entry provides for."""
        self.open_frames = set()
        self._ledger = ledger
        self._claims = {}
        self._epochs = {}
        """The latest epoch under which each host has written to each partition."""
        self._chunks = defaultdict(dict)
        self._late = defaultdict(dict)
        self._calls = defaultdict(dict)
        self._dues = defaultdict(set)
        self._closed = set()
        self._steps = {}
        self._facts = {}
        """The partition and epoch that hold each decided step, and each finished call."""
        self._step_of_turn = {}
        self._taken = defaultdict(set)
        self._rows_out = set()
        self._told = {}
        self._answered = defaultdict(list)
        self._in_append = defaultdict(list)
        self._last_append = {}

    def has_told(self, host, fact):
        """A stale owner may repeat its successor's work, so long as nothing comes of it."""
        partition, epoch = self._facts.get(fact, (None, 0))
        return self._epochs.get((host, partition), -1) >= epoch

    def must_wait(self, host, frame, now):
        """Whether this host knows of a retry that is not yet due."""
        return any(due > now and self.has_told(host, (frame, due)) for due in self._dues[frame])

    def on_send(self, host, target, value):
        if call := _call_of_row(target, value):
            self._rows_out.add((host, call))

    def on_acknowledged(self, host, target, value):
        """A tool's call is finished with the first append to leave after its reply, its copy and
        its row in the index, if it has one, were all taken."""
        message = json.loads(value) if target.topic.endswith((".return", ".output")) else {}
        if call := _call_of_row(target, value):
            self._rows_out.discard((host, call))
        elif message.get("emitter_node_id") in LEAVES:
            taken = self._taken[host, call := message["call_id"]]
            taken.add(target.topic)
            if len(taken) == 2:
                journal = NodeTopics.of("tool", message["emitter_node_id"]).journal
                # A run has the same partition number everywhere, as these topics are of one size.
                self._told[host, call] = (journal, target.partition), message.get("attempt", 0)
        if (host, call) in self._told and (host, call) not in self._rows_out:
            partition, attempt = self._told.pop((host, call))
            # Two timers, so that even after a pause the worker hears of it before it counts.
            later = asyncio.get_running_loop().call_later
            later(1e-6, later, 1e-6, self._answered[host, partition].append, (call, attempt))

    def on_append(self, host, partition, records):
        is_retry = self._last_append.get((host, partition)) == records[-1][0]
        self._last_append[host, partition] = records[-1][0]
        if not is_retry and (answered := self._answered[host, partition]):
            self._in_append[partition, records[-1][0]] += answered
            answered.clear()

    def on_landed(self, host, partition, offset, key, value):
        seen = self._ledger.seen
        if key.startswith(b"claim"):
            self._claims[partition] = offset
            return
        epoch, *name, chunk, chunks = map(int, key.split(b"."))
        self._epochs[host, partition] = max(epoch, self._epochs.get((host, partition), 0))
        is_late = epoch != self._claims[partition]
        seen["stale write"] += is_late
        for call_id in () if is_late else self._in_append.pop((partition, key), ()):
            self._facts.setdefault(call_id, (partition, epoch))
        pieces = self._chunks[partition, epoch, *name]
        if chunk in pieces:
            return
        pieces[chunk] = value
        if len(pieces) == chunks:
            seen["chunked value"] += chunks > 1
            record = json.loads(b"".join(pieces.values()))
            if is_late:
                self._late[partition][epoch, *name] = record
            else:
                self._on_value((partition, epoch), record)

    def _on_value(self, where, record):
        if record["kind"] == "seal":
            for (epoch, *name), late in sorted(self._late[where[0]].items()):
                if late["kind"] != "seal" and name <= record["last"].get(str(epoch), []):
                    self._on_value(where, self._late[where[0]].pop((epoch, *name)))
        elif record["kind"] == "closed":
            self._closed.add(record["frame_id"])
            self._dues[record["frame_id"]].clear()
            self.open_frames.discard(record["frame_id"])
        elif record["kind"] == "progress" and "ticks" in record:
            self._ledger.ticks.on_hosted(record["ticks"]["after"])
        elif record["kind"] == "entry":
            self._on_entry(where, record)

    def _note_call(self, node, entry):
        """Give the call of an entry's frame, which each resume replaces."""
        calls = self._calls[node, entry["frame_id"]]
        if "call" in entry:
            calls[entry["step"]] = entry["call"]
        return calls[max(step for step in calls if step <= entry["step"])]

    def _on_entry(self, where, entry):
        ledger, frame = self._ledger, entry["frame_id"]
        node = where[0].topic.rpartition(".")[2]
        call = self._note_call(node, entry)
        if entry["step"] > self._steps.get(frame, -1):
            self._steps[frame] = entry["step"]
            if "end" in entry:
                self._dues[frame].clear()  # A resume does not wait for what its frame did.
            if "call" in entry and entry["step"]:
                for parked in entry.get("parked", {}).values():
                    ledger.calls[parked["request"]["detail"]["args"]["call"]].is_asked_again = True
            if "kept_until" in entry.get("end", {}):
                self.open_frames.discard(frame)
            elif "call" in entry:
                self.open_frames |= {frame} - self._closed
        sent = entry.get("sent", {}).items()
        self.outputs.update(("call", call_id, terms.get("attempt", 0)) for call_id, terms in sent)
        for call_id, answer in entry.get("answers", {}).items():
            self._ledger.on_answer_journaled(call_id, answer)
        if retry := entry.get("retry"):
            self._facts.setdefault((frame, retry["due"]), where)
            self._dues[frame].add(retry["due"])
        if "then" in entry.get("sleep", {}) or "deferred" in entry.get("end", {}):
            self._facts.setdefault((frame, call.get("attempt", 0)), where)
        self.outputs.update(parked["request"]["id"] for parked in entry.get("parked", {}).values())
        if entry.get("end", {}).get("handoff"):
            self.outputs.add(handoff_of(node, call))
        elif "end" in entry and "reply_to" not in call:  # A tick answers nobody.
            ledger.on_outcome(entry["end"] | {"correlation_id": call["correlation_id"]})
            ledger.ticks.on_ended(call["correlation_id"])
        elif "end" in entry:
            self.outputs.add(
                ("reply", call["reply_to"].get("call_id", frame), call.get("attempt", 0))
            )
        for name in turns_in(json.dumps([entry.get("added"), entry.get("extras")]).encode()):
            if ledger.turns[name].place[0] == frame:
                self._facts.setdefault(ledger.turns[name].place, where)
        for message in entry.get("added", ()):
            for name in (
                turns_in(json.dumps(message).encode()) if message["kind"] == "response" else ()
            ):
                step = self._step_of_turn.setdefault((frame, name), entry["step"])
                ledger.check(step == entry["step"], "linear cost", f"{name} is journaled again")

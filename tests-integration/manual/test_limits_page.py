"""The table in `docs/limits.md` has the numbers that the code has."""

import re
from pathlib import Path
from types import SimpleNamespace

from calfkit_client.broker.provisioning import Topics
from calfkit_client.control import approvals
from calfkit_core import faults, limits
from calfkit_core.formats import topics
from calfkit_mcp import listing
from calfkit_worker.engine import frame
from calfkit_worker.runtime import host
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.scheduling import buffer
from calfkit_worker.services import outbox
from calfkit_worker.store.marks import WINDOWS

PAGE = Path(__file__).parents[2] / "docs" / "limits.md"
UNITS = {"KiB": 2**10, "MiB": 2**20, "hour": 3600, "hours": 3600, "days": 24 * 3600}


def stated():
    rows = re.findall(r"^\| (.+?) \| (\d.*?) \|", PAGE.read_text(), re.MULTILINE)
    return {
        what: [
            int(number.replace(",", "")) * UNITS.get(unit, 1)
            for number, unit in re.findall(r"(\d[\d,]*) ?(\w*)", limit)
        ]
        for what, limit in rows
    }


def longest(check):
    for length in range(1, 1000):
        try:
            check("a" * length)
        except ValueError:
            return length - 1
    return None


def test_page_agrees_with_the_code():
    site = SimpleNamespace(services=SimpleNamespace(max_workers=1))
    letters = Topics(SimpleNamespace(max_message_bytes=1), None).spec(topics.DEAD_LETTERS)
    assert stated() == {
        "The text and files in a message, by default": [limits.MAX_CONTENT_BYTES],
        "The same message as JSON": [limits.MAX_ENCODED_BYTES],
        "A record, by default": [limits.DEFAULT_MAX_MESSAGE_BYTES],
        "Large calls that one node works on at once in a worker, and as many replies": [
            limits.MAX_ENCODED_BYTES
        ],
        "Nesting of deps, arguments, results and details": [limits.MAX_JSON_DEPTH],
        "Nesting of a whole message": [limits.MAX_MESSAGE_DEPTH],
        "Model turns in a run, by default": [limits.DEFAULT_MAX_TURNS],
        "Unusable model turns in a row": [limits.MAX_BAD_TURNS],
        "Calls made together": [limits.MAX_CALLS_PER_TURN],
        "Nested calls": [limits.MAX_CALL_DEPTH],
        "Handoffs": [limits.MAX_HANDOFFS],
        "Steps of one frame": [limits.MAX_STEPS_PER_FRAME],
        "Open frames of one node in one worker": [limits.MAX_OPEN_FRAMES],
        "Records that wait for [their key](triggers.md#order) in one worker, while it reads on "
        "for other keys": [limits.MAX_RECORDS_AHEAD],
        "Crashes during one step": [limits.MAX_ATTEMPTS],
        "Wait for running steps, at a stop or a rebalance": [host.DRAIN_SECONDS],
        "Records waiting in memory, for each partition of a topic": [
            HostedNode.buffer_size.fget(site)
        ],
        "Bytes waiting in memory, likewise": [buffer.BUFFER_BYTES],
        "Step events and taps that a worker has not yet sent": [outbox._MAX_NOTICES_IN_FLIGHT],
        "Events that an `events()` stream holds, by default": [
            limits.DEFAULT_FIREHOSE_BUFFER_SIZE,
            limits.MAX_ENCODED_BYTES,
        ],
        "Memory of an ended call": [WINDOWS.usual],
        "The same, with `repeat_safe=False`": [WINDOWS.not_repeat_safe],
        "The same, at a tool or consumer that is safe to repeat": [
            WINDOWS.repeat_safe_leaf,
            WINDOWS.usual,
            WINDOWS.latest,
        ],
        "The same, for a consult that was handed off or a call that was deferred": [
            WINDOWS.handed_off
        ],
        "Memory of a failed run, for a [resume](runs.md#resume)": [limits.FAILED_FRAME_MEMORY],
        "Memory of a cancel": [frame.CANCEL_MEMORY],
        "Wait for the calls of a [turn that was cut off](conversations.md#turns-that-fail)": [
            limits.LATE_ANSWER_PATIENCE
        ],
        "A `delay=` or a `Sleep`": [limits.MAX_DELAY_DAYS * UNITS["days"]],
        "The shortest `every=` of a schedule": [limits.MIN_TICK_SECONDS * 1000],
        "Life of a dead letter": [int(letters.configs["retention.ms"]) / 1000],
        "A node's name": [longest(limits.check_node_name)],
        "A tool's name": [longest(limits.check_tool_name)],
        "A topic's name": [longest(limits.check_topic)],
        "A correlation id or a conversation id": [longest(limits.check_correlation_id)],
        "An agent's description": [limits.MAX_DESCRIPTION_CHARS],
        "The text of an approval's decision": [approvals._MAX_DECISION_CHARS],
        "Who decided an approval": [longest(limits.check_approver)],
        "An approval's edited arguments": [limits.MAX_EDIT_BYTES],
        "A fault's `error_type`": [faults.MAX_ERROR_TYPE_CHARS],
        "A fault's message": [faults._MAX_TEXT_CHARS],
        "An MCP server's list of tools": [listing.MAX_PAGES],
        "One tool of an MCP server": [listing.MAX_TOOL_CHARS],
        "Threads of a plain function, beyond `max_workers`": [limits.MAX_SPARE_THREADS],
    }

"""The tables in `docs/limits.md` have the numbers that the code has."""

import re
from pathlib import Path
from types import SimpleNamespace

from calfkit_client import dispatch
from calfkit_client.broker.provisioning import Topics
from calfkit_client.control import approvals
from calfkit_client.index import contents
from calfkit_core import faults, limits
from calfkit_core.formats import topics
from calfkit_mcp import listing
from calfkit_server import limits as server
from calfkit_server.service import receipts
from calfkit_turns import turn
from calfkit_worker.engine import frame
from calfkit_worker.runtime import host
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.scheduling import buffer
from calfkit_worker.services import outbox
from calfkit_worker.store.marks import WINDOWS

PAGE = Path(__file__).parents[2] / "docs" / "limits.md"
UNITS = {"KiB": 2**10, "MiB": 2**20, "hour": 3600, "hours": 3600, "days": 24 * 3600}


def stated(heading):
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    section = re.sub(r"\[(.+?)\]\(.+?\)", r"\1", section)
    rows = re.findall(r"^\| (.+?) \| (\d.*?) \|", section, re.MULTILINE)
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


def retention(topic):
    spec = Topics(SimpleNamespace(max_message_bytes=1), None).spec(topic)
    return int(spec.configs["retention.ms"]) / 1000


def test_sizes():
    assert stated("Sizes") == {
        "The text and files in a message, by default": [limits.MAX_CONTENT_BYTES],
        "A message as JSON, in which a typed output counts twice": [limits.MAX_ENCODED_BYTES],
        "One Kafka record, by default": [limits.DEFAULT_MAX_MESSAGE_BYTES],
        "Nesting of deps, arguments, results and details": [limits.MAX_JSON_DEPTH],
        "Nesting of a whole message": [limits.MAX_MESSAGE_DEPTH],
        "A message that `ck trace` shows": [contents._LARGEST_SHOWN],
        "The copy for `ck trace` of a very large answer or trigger's prompt": [
            limits.MAX_EXCERPT_CHARS
        ],
        "An MCP server's list of tools": [listing.MAX_PAGES],
        "One tool of an MCP server": [listing.MAX_TOOL_CHARS],
    }


def test_limits_of_a_run():
    assert stated("A run") == {
        "Model turns, by default": [limits.DEFAULT_MAX_TURNS],
        "Unusable model turns in a row": [limits.MAX_BAD_TURNS],
        "Pauses of one turn by its provider": [turn._MAX_PAUSES],
        "Calls made together": [limits.MAX_CALLS_PER_TURN],
        "Nested calls": [limits.MAX_CALL_DEPTH],
        "Handoffs": [limits.MAX_HANDOFFS],
        "Steps of one frame": [limits.MAX_STEPS_PER_FRAME],
        "Crashes during one step": [limits.MAX_ATTEMPTS],
        "A `delay=` or a `Sleep`": [limits.MAX_DELAY_DAYS * UNITS["days"]],
        "The shortest `every=` of a schedule": [limits.MIN_TICK_SECONDS * 1000],
        "Wait for the calls of a failed conversation turn": [limits.LATE_ANSWER_PATIENCE],
    }


def test_limits_of_a_worker():
    node = SimpleNamespace(services=SimpleNamespace(max_workers=1))
    assert stated("A worker") == {
        "Open frames of each node": [limits.MAX_OPEN_FRAMES],
        "Large calls in each node's memory, and large replies likewise": [limits.MAX_ENCODED_BYTES],
        "Records in memory, for each partition of a topic": [HostedNode.buffer_size.fget(node)],
        "Bytes in memory, for each partition of a topic": [buffer.BUFFER_BYTES],
        "A trigger's runs that are queued or under way": [HostedNode.buffer_size.fget(node)],
        "Records that wait for their key": [limits.MAX_RECORDS_AHEAD],
        "Step events not yet sent": [
            outbox._MAX_NOTICES_IN_FLIGHT,
            outbox._MAX_NOTICE_BYTES_IN_FLIGHT,
        ],
        "Threads of a sync tool, beyond `max_workers`": [limits.MAX_SPARE_THREADS],
        "Wait for running steps, at a stop or a rebalance": [host.DRAIN_SECONDS],
    }


def test_limits_of_a_client():
    assert stated("A client") == {
        "Unread events of `client.events()`, by default": [
            limits.DEFAULT_FIREHOSE_BUFFER_SIZE,
            limits.MAX_ENCODED_BYTES,
        ],
        "Runs from `send` that are watched until a worker begins them": [
            dispatch._MAX_UNHEARD,
            dispatch._MAX_UNHEARD_BYTES,
        ],
        "Time in which a lost start is sent again": [dispatch._SURELY_REMEMBERED],
    }


def test_limits_of_a_server():
    assert stated("A server") == {
        "A request's body": [server.MAX_BODY_BYTES, server.MAX_BODY_VALUES, limits.MAX_JSON_DEPTH],
        "The bodies of all open requests": [
            server.MAX_HELD_BYTES,
            server.MAX_HELD_BYTES_PER_CALLER,
        ],
        "Open streams, and requests that wait for a run": [
            server.MAX_OPEN_STREAMS,
            server.MAX_STREAMS_PER_CALLER,
        ],
        "A run's or a conversation's id that a caller chooses": [server.MAX_ID_CHARS],
        "Time in which such an id joins its first run": [receipts._KEPT_FOR],
        "Runs in a page of the list, or in one bulk resume": [server.MAX_RUNS_PER_PAGE],
        "Failed runs offered for a bulk resume": [server.MAX_RESUMABLE_LISTED],
        "Bytes shown of a dead letter": [server.MAX_DEAD_LETTER_BYTES_SHOWN],
        "Wait for an answer from the broker": [server.BROKER_PATIENCE],
    }


def test_how_long_things_are_kept():
    assert stated("How long things are kept") == {
        "The id of an ended run or call, unless a row below applies": [WINDOWS.usual],
        "The id, at a `BackendAgent` or a tool with `repeat_safe=False`": [WINDOWS.not_repeat_safe],
        "The id, at any other tool or a consumer": [
            WINDOWS.repeat_safe_leaf,
            WINDOWS.usual,
            WINDOWS.latest,
        ],
        "The id of a deferred call, or of a consult or handoff that was handed on": [
            WINDOWS.handed_off
        ],
        "A failed run, for a resume": [limits.FAILED_FRAME_MEMORY],
        "A cancel": [frame.CANCEL_MEMORY],
        "A step in the run index": [retention(topics.RUN_STEPS)],
        "A dead letter": [retention(topics.DEAD_LETTERS)],
    }


def test_names_and_texts():
    assert stated("Names and texts") == {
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
        "A fault's message in the run index": [limits.MAX_INDEXED_ERROR_CHARS],
        "An uncaught exception's causes": [faults._MAX_CAUSES, faults._MAX_CAUSE_DEPTH],
        "An uncaught exception's attributes": [
            faults._MAX_ATTR_ITEMS,
            faults._MAX_ATTR_CHARS,
            faults._MAX_ATTR_DEPTH,
        ],
    }

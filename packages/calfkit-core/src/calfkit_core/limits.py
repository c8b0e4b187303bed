"""The limits on a run, and the checks on names and numbers. `docs/limits.md` explains them."""

import re
import sys

DEFAULT_MAX_MESSAGE_BYTES = 5 * 1024 * 1024
"""The largest record that a client and its workers write. A larger message goes in pieces."""
MAX_CONTENT_BYTES = 64 * 1024 * 1024
"""The most text and files that a message holds, when it is sent in pieces."""
MAX_ENCODED_BYTES = 2 * MAX_CONTENT_BYTES
"""The same as JSON. It is also the room that large messages share in each place that holds any."""
DEFAULT_FIREHOSE_BUFFER_SIZE = 1024
"""How many events an `events()` stream holds, unless told otherwise."""
DEFAULT_MAX_TURNS = 100

MAX_JSON_DEPTH = 64
MAX_MESSAGE_DEPTH = 160
MAX_CALL_DEPTH = 16
MAX_HANDOFFS = 128
MAX_CALLS_PER_TURN = 256
MAX_BAD_TURNS = 3
MAX_STEPS_PER_FRAME = 100_000
MAX_OPEN_FRAMES = 200_000
MAX_RECORDS_AHEAD = 10_000
MAX_ATTEMPTS = 3
FAILED_FRAME_MEMORY = 7 * 24 * 3600.0
MAX_DELAY_DAYS = 3650
MIN_TICK_SECONDS = 0.01
LATE_ANSWER_PATIENCE = 10.0
"""How long a conversation waits to learn what became of the calls of a turn that was cut off."""
CLOCK_SKEW = 30.0
"""How many seconds the clocks of a mesh's machines may differ by."""
MAX_SPARE_THREADS = 3
MAX_INDEXED_ERROR_CHARS = 200
MAX_EXCERPT_CHARS = 32_000
MAX_DESCRIPTION_CHARS = 512
MAX_CORRELATION_ID_CHARS = 256
MAX_TOPIC_CHARS = 249
MAX_EDIT_BYTES = 256 * 1024

_NODE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,63}")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_TOPIC = re.compile(rf"(?!\.{{1,2}}$)[A-Za-z0-9._-]{{1,{MAX_TOPIC_CHARS}}}")


def check_node_name(name: str) -> str:
    rule = "1 to 64 letters, digits, '.', '_' or '-', with no '.' or '-' first"
    return _check(_NODE_NAME, name, "node name", rule)


def check_tool_name(name: str) -> str:
    return _check(_TOOL_NAME, name, "tool name", "1 to 64 letters, digits, '_' or '-'")


def check_topic(topic: str) -> str:
    rule = f"1 to {MAX_TOPIC_CHARS} letters, digits, '.', '_' or '-'"
    return _check(_TOPIC, topic, "topic name", rule)


def _check(pattern: re.Pattern[str], name: str, what: str, rule: str) -> str:
    if not isinstance(name, str) or not pattern.fullmatch(name):
        raise ValueError(f"{name!r:.80} is not a valid {what}. Use {rule} (ASCII only).")
    return name


def check_flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name}= is True or False, not {value!r:.80}.")
    return value


def check_correlation_id(value: str) -> str:
    return _check_id(value, "correlation id")


def check_conversation_id(value: str) -> str:
    return _check_id(value, "conversation id")


def check_approver(value: str) -> str:
    return _check_id(value, "name for who decided")


def _check_id(value: str, what: str) -> str:
    if not (
        isinstance(value, str)
        and 0 < len(value) <= MAX_CORRELATION_ID_CHARS
        and value.isprintable()
    ):
        raise ValueError(
            f"{value!r:.80} is not a valid {what}. Use a string of 1 to "
            f"{MAX_CORRELATION_ID_CHARS} printable characters."
        )
    return value


def check_seconds(name: str, value: float | None) -> float | None:
    if value is not None and not (
        isinstance(value, int | float) and 0 < value <= sys.float_info.max
    ):
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}.")
    return value


def require_seconds(name: str, value: float) -> None:
    if check_seconds(name, value) is None:
        raise ValueError(f"{name} is a number of seconds. For the default, leave it out.")


def check_delay(name: str, value: float) -> float:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and 0 <= value <= MAX_DELAY_DAYS * 24 * 3600):
        raise ValueError(
            f"{name} must be a number of seconds, from 0 up to {MAX_DELAY_DAYS:,} days, and not "
            f"{value!r:.80}."
        )
    return value


def check_count(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return value

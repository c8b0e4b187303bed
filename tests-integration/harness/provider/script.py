"""The turns that a script is made of."""

import asyncio
import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from uuid import uuid4


@dataclass(frozen=True)
class Call:
    """A tool call. `args` that are a string go out as they are, valid JSON or not."""

    name: str
    args: dict | str = field(default_factory=dict)
    id: str | None = None

    @property
    def raw_args(self):
        return self.args if isinstance(self.args, str) else json.dumps(self.args)


def call(name, /, **args):
    return Call(name, args)


class Gate:
    """Holds back every reply that names it, until `open()`. `arrived` counts them."""

    def __init__(self):
        self.arrived = 0
        self._lock = threading.Lock()
        self._opened = threading.Event()

    def open(self):
        self._opened.set()

    async def reached(self, count=1, timeout=60):
        """Wait until `count` replies have come to the gate."""
        async with asyncio.timeout(timeout):
            while self.arrived < count:  # noqa: ASYNC110 (other threads do the counting)
                await asyncio.sleep(0.005)

    def hold(self, closing):
        with self._lock:
            self.arrived += 1
        while not self._opened.wait(0.1):
            if closing.is_set():
                raise ConnectionAbortedError


@dataclass(frozen=True)
class Reply:
    """A model's answer.

    `text` is a string, or a list of the chunks to stream. `cut_off` ends it as `max_tokens` does.
    `usage` is the input and output tokens, or `None` to report none. `gate` holds the whole
    answer; `pause` holds a stream after its first chunk of text, which is also where `drop`
    closes the connection, and where `stop_short` ends the body in good order, as a proxy may.
    An answer that is not streamed is held, or dropped, whole.
    """

    text: str | Sequence[str] | None = None
    calls: Sequence[Call] = ()
    reasoning: str | None = None
    cut_off: bool = False
    usage: tuple[int, int] | None = (10, 5)
    gate: Gate | None = None
    pause: Gate | None = None
    drop: bool = False
    stop_short: bool = False
    stop: str | None = None
    """The provider's own word for how it ended."""
    refusal: str | None = None
    cached: tuple[int, int] = (0, 0)
    """How many of the input tokens were read from the cache, and how many written to it."""
    commentary: str | None = None
    """A message of the Responses API that comes before the answer."""


@dataclass(frozen=True)
class Raw:
    """An answer that no API would give: a body, and the events of a stream, sent as they are."""

    body: dict | None = None
    events: Sequence[dict | str] = ()


@dataclass(frozen=True)
class Failure:
    """An HTTP error. `{key}` in the message stands for the caller's API key."""

    status: int
    message: str = "The scripted provider failed."
    code: str | None = None
    headers: dict = field(default_factory=lambda: {"retry-after-ms": "1"})


BAD_KEY = Failure(401, "Incorrect API key provided: {key}.", "invalid_api_key")
TOO_LONG = Failure(400, "prompt is too long: 9000 tokens > 8192 maximum", "context_length_exceeded")
HANG = Reply(gate=Gate())


def by_turn(turns):
    """Give each conversation these turns in order, counting from its last user message."""
    return lambda request: turns[request.turn]


def as_answer(turn):
    match turn:
        case Reply() | Failure() | Raw():
            return turn
        case str():
            return Reply(turn)
        case Call():
            return Reply(calls=[turn])
        case list() | tuple():
            return Reply(calls=turn)
    raise TypeError(f"{turn!r} is not a turn.")


def fresh_id(prefix):
    return f"{prefix}_{uuid4().hex[:20]}"

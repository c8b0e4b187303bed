"""Which runs are wanted, and how to ask the cache for them."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from dataclasses import dataclass
from math import inf
from typing import Any, TypeAlias, get_args

from pydantic import FiniteFloat, TypeAdapter
from pydantic_core import to_json

from calfkit_client.index.history import RunHistory
from calfkit_client.index.run_info import RunStatus
from calfkit_core.limits import check_node_name

OPEN = "open"
"""The status in the cache of a run that is running or waiting. Only all its rows tell which."""

Place: TypeAlias = tuple[FiniteFloat, str, str, str]
"""When a run began, its id, its agent and its first frame. Runs are listed in that order."""

_LAST_CHARACTER = chr(0x10FFFF)


@dataclass(frozen=True, kw_only=True)
class RunFilter:
    """The runs that began from `since` up to, but not at, `until`, and that match the rest."""

    agent: str | None = None
    status: RunStatus | None = None
    since: float = 0
    until: float = inf
    conversations: tuple[str, ...] = ()
    """Any of these, if there are some. So too for `id_prefixes`."""
    id_prefixes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.agent is not None:
            check_node_name(self.agent)
        if self.status is not None and self.status not in get_args(RunStatus):
            known = ", ".join(get_args(RunStatus))
            raise ValueError(f"{self.status!r:.80} is no status. Use {known}.")
        for conversation in self.conversations:
            _check_printable(conversation, "conversation id")
        for prefix in self.id_prefixes:
            _check_printable(prefix, "start of an id")

    @property
    def wants_open(self) -> bool:
        return self.status in ("running", "waiting")

    @property
    def wants_completed(self) -> bool:
        return self.status in (None, "completed")

    @property
    def needs_steps(self) -> bool:
        return self.status is None or self.wants_open


@dataclass(frozen=True)
class Query:
    wanted: RunFilter
    after: Place | None = None

    def parameters(self) -> dict[str, Any]:
        wanted = self.wanted
        return {
            **vars(wanted),
            **dict(zip(("at", "run", "of", "frame"), self.after or (), strict=False)),
            "status": OPEN if wanted.wants_open else wanted.status,
            **{f"chat{n}": chat for n, chat in enumerate(wanted.conversations)},
            **{f"first{n}": prefix for n, prefix in enumerate(wanted.id_prefixes)},
            **{f"last{n}": prefix + _LAST_CHARACTER for n, prefix in enumerate(wanted.id_prefixes)},
        }

    @property
    def source(self) -> str:
        """The SQL for the runs that match, but for telling running ones from waiting ones."""
        wanted = self.wanted
        chats = ", ".join(f":chat{n}" for n in range(len(wanted.conversations)))
        # The plus keeps SQLite from the index of ids, whose matches it would have to sort.
        ids = [f"+id BETWEEN :first{n} AND :last{n}" for n in range(len(wanted.id_prefixes))]
        terms = {
            "started >= :since AND started < :until": True,
            "(started, id, agent, frame) < (:at, :run, :of, :frame)": self.after,
            "status = :status": wanted.status,
            "status != 'completed'": not wanted.wants_completed,  # For `other_runs`.
            "agent = :agent": wanted.agent,
            f"conversation IN ({chats})": chats,
            f"({' OR '.join(ids)})": ids,
        }
        where = " AND ".join(term for term, is_used in terms.items() if is_used)
        return f"FROM runs WHERE {where} ORDER BY started DESC, id DESC, agent DESC, frame DESC"


def _check_printable(text: str, what: str) -> None:
    if not text.isprintable():
        raise ValueError(f"{text!r:.80} is no {what}: it has a character that is not printable.")


def cursor_after(run: RunHistory) -> str:
    """Give the text with which a search goes on after this run, in any process."""
    place = run.start.at, run.last.correlation_id, run.start.agent, run.start.frame_id
    return urlsafe_b64encode(to_json(place)).decode().rstrip("=")


def place_in(cursor: str) -> Place:
    try:
        return TypeAdapter[Place](Place).validate_json(urlsafe_b64decode(cursor + "=="))
    except ValueError:
        raise ValueError(f"{cursor!r:.80} is no cursor. Use one that a page gave.") from None

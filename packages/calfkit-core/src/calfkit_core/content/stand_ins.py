"""What others are shown in place of a model's own words.

A response notes its stand-in as it is written, so that whichever node later sends the history on
can put that in its place. A stand-in has a `text` for all of the response's, or `args` by call id.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from calfkit_core.content import transcript
from calfkit_core.content.history import Cell, cells_of, history_of
from calfkit_core.content.state import State
from calfkit_core.content.transcript import RawMessage, RawPart

StandIn: TypeAlias = dict[str, Any]

HELD = "calf.held"
"""For anyone but the model, within its run: these words have passed no check."""
PRIVATE = "calf.private"
"""For anyone but the caller: an answer may have what its type hides."""


def with_stand_in(response: RawMessage, kind: str, stand_in: StandIn | None) -> RawMessage:
    notes = {key: note for key, note in _notes(response).items() if key != kind}
    return {**response, "metadata": notes | ({kind: stand_in} if stand_in else {})}


def stand_in_of(message: RawMessage, kind: str) -> StandIn | None:
    note = _notes(message).get(kind)
    return note if isinstance(note, dict) else None


def shown_state(state: State, *kinds: str) -> State:
    cells = shown_messages(cells_of(state.message_history), kinds)
    return state.model_copy(update={"message_history": history_of(cells)})


def shown_messages(cells: Iterable[Cell], kinds: Sequence[str]) -> Iterator[Cell]:
    """Every call stays, with its result. A response that is left empty goes, with its reproof."""
    was_dropped = False
    for cell in cells:
        raw = shown_message(cell.raw, kinds)
        is_reproof = was_dropped and _notes(raw) and transcript.is_correction(raw)
        was_dropped = raw is not cell.raw and all(
            part.get("part_kind") == "thinking" for part in raw["parts"]
        )
        if not (was_dropped or is_reproof):
            yield cell if raw is cell.raw else Cell(raw)


def shown_message(raw: RawMessage, kinds: Sequence[str]) -> RawMessage:
    for kind in kinds:
        if stand_in := stand_in_of(raw, kind):
            parts = list(_replaced(raw["parts"], stand_in))
            raw = {**with_stand_in(raw, kind, None), "parts": parts}
    return raw


def _replaced(parts: list[RawPart], stand_in: StandIn) -> Iterator[RawPart]:
    texts = [part for part in parts if part.get("part_kind") == "text"]
    for part in parts:
        match part, stand_in:
            case {"part_kind": "text"}, {"text": str(text)}:
                if text and part is texts[-1]:
                    # A provider's details, such as citations, may quote the text.
                    yield {**part, "content": text, "provider_details": None}
            case {"part_kind": "tool-call", "tool_call_id": str(call_id)}, {"args": dict(args)}:
                yield {**part, "args": args[call_id]} if call_id in args else part
            case _:
                yield part


def _notes(message: RawMessage) -> dict[str, Any]:
    """A caller may have written anything there."""
    notes = message.get("metadata")
    return notes if isinstance(notes, dict) else {}

"""A shared history as one agent's model must see it.

The history itself is never changed. In the view, other agents' turns are attributed text, so that
none of their ids or reasoning reaches this provider, and every call has one result and an id that
any provider accepts.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from calfkit_core.content import transcript
from calfkit_core.content.files import files_in
from calfkit_core.content.history import Cell, History, cells_of, decode_message
from calfkit_core.content.stand_ins import HELD, PRIVATE, shown_message
from calfkit_core.content.transcript import RawMessage
from calfkit_core.values import json_text

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_NO_RESULT = "This call has no result: it may not have been run."
_SHARED_PARTS = {"system-prompt", "user-prompt", "text", "tool-call", "tool-return"}


@dataclass(frozen=True, slots=True)
class _Seen:
    """One message for one viewer, with the ids of the calls or results in it."""

    viewer: str
    message: ModelMessage | None
    ids: tuple[str, ...] = ()
    ids_are_usable: bool = True
    is_prompt: bool = False
    has_files: bool = False


class View:
    """`messages` is what to send. `fresh_id` gives a new call an id that none of them has."""

    def __init__(self, viewer: str, history: History) -> None:
        self.messages: list[ModelMessage] = []
        self.prompt: ModelMessage | None = None
        """The latest one."""
        self.has_files = False
        self._used_ids: set[str] = set()
        # The last response's calls that are unanswered, by the id that the history gives them.
        self._open: list[tuple[str, ToolCallPart]] = []
        self._results: list[Any] = []
        awaited: _Seen | None = None
        for cell in cells_of(history):
            seen = _seen(viewer, cell)
            if seen.message is None:
                continue
            self.prompt = seen.message if seen.is_prompt else self.prompt
            self.has_files |= seen.has_files
            if awaited and seen.message.kind == "request" and seen.ids == awaited.ids:
                self.messages.append(seen.message)
                awaited = None
            else:
                awaited = self._add(seen, awaited)
        self._add(_Seen(viewer, None), awaited)
        if not self.messages or self.messages[-1].kind == "response":
            self.messages.append(ModelRequest([UserPromptPart("Continue.")]))
        if self.messages[0].kind == "response":
            self.messages.insert(0, ModelRequest([UserPromptPart("Begin.")]))

    def fresh_id(self, given: str) -> str:
        return transcript.fresh_call_id(given, self._used_ids)

    def _add(self, seen: _Seen, awaited: _Seen | None) -> _Seen | None:
        """Add a message. Return it if the next one is expected to answer exactly its calls."""
        if awaited and isinstance(awaited.message, ModelResponse):
            self._open = [(call.tool_call_id, call) for call in awaited.message.tool_calls]
        message = seen.message
        if isinstance(message, ModelRequest):
            rest = [p for part in message.parts if (p := self._unless_awaited(part)) is not None]
            if rest:
                self._close()
                self.messages.append(replace(message, parts=rest))
            return None
        self._close()
        if message and seen.ids_are_usable and self._used_ids.isdisjoint(seen.ids):
            self._used_ids.update(seen.ids)
            self.messages.append(message)
            return seen
        if message:
            self.messages.append(replace(message, parts=list(map(self._renamed, message.parts))))
        return None

    def _renamed(self, part: Any) -> Any:
        if not isinstance(part, ToolCallPart):
            return part
        renamed = replace(part, tool_call_id=self.fresh_id(part.tool_call_id))
        self._open.append((part.tool_call_id, renamed))
        return renamed

    def _unless_awaited(self, part: Any) -> Any:
        if (answered := _answered_id(part)) is None:
            return part
        for index, (given, call) in enumerate(self._open):
            if given == answered:
                self._results.append(replace(part, tool_call_id=call.tool_call_id))
                del self._open[index]
                return None
        return _labelled(f"{part.tool_name} returned", _pieces(part))

    def _close(self) -> None:
        for _, call in self._open:
            self._results.append(ToolReturnPart(call.tool_name, _NO_RESULT, call.tool_call_id))
        if self._results:
            self.messages.append(ModelRequest(self._results))
        self._open, self._results = [], []


def _seen(viewer: str, cell: Cell) -> _Seen:
    seen: _Seen | None = cell.cache
    if seen is None or seen.viewer != viewer:
        message = _as_shown(viewer, cell.raw)
        is_empty = all(part.part_kind == "thinking" for part in message.parts)
        seen = _Seen(viewer, None) if is_empty else _with_ids(viewer, message)
        has_files = bool(files_in(cell.raw["parts"]))
        seen = cell.cache = replace(seen, is_prompt=_is_prompt(cell.raw), has_files=has_files)
    return seen


def _is_prompt(raw: RawMessage) -> bool:
    return bool(transcript.parts_of(raw, "user-prompt")) and not transcript.is_correction(raw)


def _as_shown(viewer: str, raw: RawMessage) -> ModelMessage:
    author, is_correction = transcript.author_of(raw), transcript.is_correction(raw)
    # A person may share the viewer's name.
    if author is None or (author == viewer and not _is_prompt(raw)):
        return _decoded(raw, raw["parts"])
    parts = shown_message(raw, [HELD, PRIVATE])["parts"]
    shared = [p for p in parts if p.get("part_kind") in _SHARED_PARTS and not is_correction]
    return ModelRequest([_attributed(part, author) for part in _decoded(raw, shared).parts])


def _decoded(raw: RawMessage, parts: list[transcript.RawPart]) -> ModelMessage:
    usable = list(filter(None, map(_acceptable, parts)))
    message = decode_message({**raw, "parts": usable, "instructions": None})
    for part in message.parts:
        # Some providers get a list as one block for each item, and refuse a block that is blank.
        if isinstance(part, ToolReturnPart) and not part.files:
            text = "[]" if part.content == [] else part.model_response_str(wrap_if_error=False)
            part.content = text if text.strip() else "(no output)"
    return message


def _with_ids(viewer: str, message: ModelMessage) -> _Seen:
    if isinstance(message, ModelRequest):
        answered = map(_answered_id, message.parts)
        return _Seen(viewer, message, tuple(found for found in answered if found is not None))
    ids = tuple(call.tool_call_id for call in message.tool_calls)
    usable = set(filter(transcript.CALL_ID.fullmatch, ids))
    return _Seen(viewer, message, ids, len(usable) == len(ids))


def _answered_id(part: Any) -> str | None:
    return part.tool_call_id if getattr(part, "tool_name", None) is not None else None


def _acceptable(part: transcript.RawPart) -> transcript.RawPart | None:
    """Make a part acceptable to every provider, or drop it."""
    content = part.get("content")
    match part.get("part_kind"):
        case "text" | "user-prompt" | "system-prompt" if _is_blank(content):
            return None
        case "tool-call":
            name = _NOT_IN_A_NAME.sub("_", part["tool_name"])[:64] or "unnamed"
            try:
                parsed = transcript.arguments_of(part)
            except ValueError:
                parsed = {}
            # Text that is valid stays as it was written, which keeps a provider's cache warm.
            return {**part, "tool_name": name, "args": part["args"] if parsed else {}}
    return part


def _is_blank(content: Any) -> bool:
    return isinstance(content, str) and not content.strip()


def _attributed(part: Any, author: str) -> SystemPromptPart | UserPromptPart:
    match part:
        case SystemPromptPart():
            return part
        case ToolCallPart():
            return _labelled(f"{author} called {part.tool_name}", json_text(part.args))
        case ToolReturnPart():
            verb = "returned" if part.outcome == "success" else "gave an error"
            return _labelled(f"{part.tool_name} {verb} to {author}", _pieces(part))
    return _labelled(author, part.content)


def _pieces(result: ToolReturnPart) -> list[Any]:
    return result.content_items(mode="str", wrap_if_error=False)


def _labelled(label: str, content: Any) -> UserPromptPart:
    match content:
        case str(text) | [str(text)]:
            return UserPromptPart(f"[{label}] {text}")
    return UserPromptPart([f"[{label}]", *(content if isinstance(content, list) else [content])])

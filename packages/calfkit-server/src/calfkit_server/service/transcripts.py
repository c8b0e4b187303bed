"""A conversation's history, as a caller may read it."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from calfkit_core.content import transcript
from calfkit_core.content.files import files_in
from calfkit_core.content.history import History, raw_messages
from calfkit_core.content.transcript import RawMessage
from calfkit_server.service.views import View


class Call(View):
    id: str
    name: str
    args: dict[str, Any]


class ChatMessage(View):
    role: Literal["system", "user", "assistant", "tool"]
    text: str
    author: str | None = None
    files: list[str] = Field(default_factory=list, description="The media type of each.")
    tool_calls: list[Call] = Field(default_factory=list)
    tool_call_id: str | None = None
    outcome: str | None = Field(default=None, description="That of a tool's result.")


def messages_of(history: History, is_operator: bool) -> list[ChatMessage]:
    """An operator gets all but reasoning. Anyone else gets each turn's prompt and its answer."""
    raws = raw_messages(history)
    if is_operator:
        return [message for raw in raws for message in _whole(raw)]
    shown: list[ChatMessage] = []
    for raw, following in zip(raws, [*raws[1:], None], strict=False):
        if _is_prompt(raw):
            shown += (message for message in _whole(raw) if message.role == "user")
        elif text := _answer_in(raw, following):
            shown.append(ChatMessage(role="assistant", text=text, author=transcript.author_of(raw)))
    return shown


def _is_prompt(raw: RawMessage) -> bool:
    """What a tool adds to its result, and what a gate says, also take the form of a prompt."""
    kinds = {part.get("part_kind") for part in raw["parts"]}
    return (
        "user-prompt" in kinds and "tool-return" not in kinds and not transcript.is_correction(raw)
    )


def _answer_in(raw: RawMessage, following: RawMessage | None) -> str | None:
    """Text that was not the last word of its turn may have been rejected by a gate."""
    if raw["kind"] != "response" or transcript.parts_of(raw, "tool-call"):
        return None
    return transcript.output_in(raw) if following is None or _is_prompt(following) else None


def _whole(raw: RawMessage) -> Iterator[ChatMessage]:
    files = [file["media_type"] for file in files_in(transcript.parts_of(raw, "user-prompt"))]
    results = transcript.parts_of(raw, "tool-return")
    outcomes = {part["tool_call_id"]: part.get("outcome") for part in results}
    for message in transcript.to_messages(raw):
        yield ChatMessage(
            role=message.role,
            text=message.content,
            author=message.name,
            files=files if message.role == "user" else [],
            tool_calls=[Call(id=c.id, name=c.name, args=c.args) for c in message.tool_calls],
            tool_call_id=message.tool_call_id,
            outcome=outcomes.get(message.tool_call_id),
        )

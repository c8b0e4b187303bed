"""What an agent reports during one turn, translated to backend events. There is no I/O here."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from acp import schema

from calfkit_core.events import (
    Allow,
    BackendEvent,
    Deny,
    Message,
    PermissionOption,
    PermissionRequest,
    TextChunk,
    ToolCall,
    ToolResult,
    TurnEnd,
    Usage,
)

_STATUSES: dict[str | None, Literal["ok", "error"]] = {"completed": "ok", "failed": "error"}


@dataclass
class _Call:
    """A tool call, which agents describe a few fields at a time."""

    id: str
    fields: dict[str, Any] = field(default_factory=dict)
    printed: list[str] = field(default_factory=list)
    announced: bool = False
    ended: bool = False

    @property
    def name(self) -> str:
        # Never the title: a model writes that, and could make it read like an allowed tool.
        return str(self.fields.get("name") or self.fields.get("kind") or "other")

    @property
    def args(self) -> dict[str, Any]:
        raw = self.fields.get("raw_input", {})
        return raw if isinstance(raw, dict) else {"input": raw}

    @property
    def output(self) -> Any:
        if self.printed:
            return "".join(self.printed)
        content = self.fields.get("content") or None
        texts = [item.get("content", {}).get("text") for item in content or ()]
        return "\n".join(texts) if texts and all(texts) else self.fields.get("raw_output", content)

    def announce(self) -> Iterator[ToolCall]:
        if not self.announced:
            self.announced = True
            yield ToolCall(self.id, self.name, self.args, self.fields.get("title"))

    def end(
        self, status: Literal["ok", "error", "pending"], content: Any
    ) -> Iterator[BackendEvent]:
        yield from self.announce()
        if not self.ended:
            self.ended = True
            yield ToolResult(self.id, status, content)


class Turn:
    """Gives each call one `ToolCall` and then one `ToolResult`, however the agent words them."""

    def __init__(self) -> None:
        self.stop_reason: str | None = None
        self._text: list[str] = []
        self._calls: dict[str, _Call] = {}
        self._usage: Usage | None = None
        self._message_id: str | None = None
        self.new_paragraph = False

    def update(self, update: object) -> Iterator[BackendEvent]:
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)) if text:
                if update.message_id:
                    self.new_paragraph |= update.message_id != self._message_id
                    self._message_id = update.message_id
                if self.new_paragraph and self._text and not self._text[-1].endswith("\n"):
                    text = f"\n\n{text}"
                self.new_paragraph = False
                self._text.append(text)
                yield TextChunk(text)
            case schema.ToolCallStart() | schema.ToolCallProgress():
                call = self._describe(update)
                if update.status in _STATUSES:
                    yield from call.end(_STATUSES[update.status], call.output)
                # A call may be opened while the model is still writing its arguments.
                elif call.args or update.status == "in_progress":
                    yield from call.announce()

    def ask(
        self,
        described: schema.ToolCallUpdate,
        options: Sequence[schema.PermissionOption],
        meta: Mapping[str, Any],
    ) -> tuple[list[ToolCall], PermissionRequest]:
        call = self._describe(described, meta)
        shown = ("title", "kind", "locations", "content")
        detail = {"args": call.args} | {k: call.fields[k] for k in shown if call.fields.get(k)}
        offered = tuple(PermissionOption(o.option_id, o.name, o.kind) for o in options)
        return list(call.announce()), PermissionRequest(call.id, call.name, offered, detail)

    def is_busy_besides(self, request: PermissionRequest) -> bool:
        return any(not call.ended and call.id != request.id for call in self._calls.values())

    def deny(self, request: PermissionRequest, reason: str) -> Iterator[BackendEvent]:
        return self._calls[request.id].end("error", {"denied": reason})

    def spend(self, usage: Usage) -> None:
        self._usage = usage if self._usage is None else self._usage + usage

    def end(self) -> Iterator[BackendEvent]:
        for call in self._calls.values():
            yield from call.end("pending", call.output)
        text = "".join(self._text)
        yield TurnEnd(text, self.stop_reason, Message("assistant", text), self._usage)

    def _describe(
        self,
        update: schema.ToolCallStart | schema.ToolCallProgress | schema.ToolCallUpdate,
        meta: Mapping[str, Any] | None = None,
    ) -> _Call:
        call = self._calls.get(update.tool_call_id)
        # A model may use an id again, and agents pass its ids on.
        if call is None or (call.ended and not isinstance(update, schema.ToolCallProgress)):
            call = self._calls[update.tool_call_id] = _Call(update.tool_call_id)
        call.fields |= update.model_dump(mode="json", exclude_none=True)
        # The protocol leaves these to `_meta`, where each maker has its own convention.
        meta = {**(meta or {}), **(update.field_meta or {})}
        match meta:
            case {"kiro": {"toolId": name}} | {"claudeCode": {"toolName": name}}:
                call.fields.setdefault("name", name)
        match meta.get("terminal_output") or meta.get("terminal_output_delta"):
            case {"data": str(printed)}:
                call.printed.append(printed)
        self.new_paragraph |= not call.announced
        return call


def tokens_of(usage: schema.Usage) -> Usage:
    """Count cached input as input, as model backends do. ACP's total says whether it already is."""
    cached = (usage.cached_read_tokens or 0) + (usage.cached_write_tokens or 0)
    apart = usage.input_tokens + cached + usage.output_tokens <= usage.total_tokens
    read = usage.input_tokens + (cached if apart else 0)
    return Usage(read or None, usage.output_tokens or None, usage.total_tokens or None)


def choose(request: PermissionRequest, decision: Allow | Deny) -> tuple[str | None, str | None]:
    """Return the id of the option to answer with, if one fits, and the reason if it denies."""

    def first(kind: str) -> str | None:
        return next((option.option_id for option in request.options if option.kind == kind), None)

    match decision:
        case Deny(reason):
            reason = reason or "Permission was denied."
        case Allow(option_id=None, remember=remember):
            lasting = first("allow_always") if remember else None
            if chosen := lasting or first("allow_once"):
                return chosen, None
            reason = "The agent offered no way to allow this once. Use Allow(remember=True)."
        case Allow(option_id):
            for option in request.options:
                if option.option_id == option_id:
                    return option_id, None if option.kind.startswith("allow") else option.name
            reason = f"The agent did not offer the option {option_id!r}."
    # Not `reject_always`, which would outlive the run.
    return first("reject_once"), reason

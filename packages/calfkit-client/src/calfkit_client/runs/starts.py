"""The message that starts a run. Whatever a worker could not read back is refused here.

Each value is checked as it is added, so that a long history is not read again at every turn.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from calfkit_client.connection import Connection
from calfkit_client.runs.prompts import Prompt, check_size, check_text, content_of
from calfkit_core.budget import Budget
from calfkit_core.content import transcript
from calfkit_core.content.history import History, HistoryItem, raw_messages
from calfkit_core.content.state import State
from calfkit_core.formats.wire import Address, CallMessage, ConversationRef
from calfkit_core.ids import new_id
from calfkit_core.limits import check_correlation_id, check_delay, check_seconds
from calfkit_core.values import exact_json, json_value


class RunOptions(TypedDict, total=False):
    """The keyword arguments of `send`, `start` and `execute`."""

    correlation_id: str | None
    """Names the run. Making the same start again on this agent joins the first."""
    message_history: Iterable[HistoryItem] | None
    deps: Mapping[str, Any] | None
    """JSON values that every tool and seam in the run can read. The model never sees them."""
    temp_instructions: str | None
    author: str | None
    progress: bool
    """Also stream `ProgressEvent`s, such as the answer's text as it is written."""
    delay: float | None
    """Seconds before the run begins. The agent keeps it, so this process need not stay."""
    deadline: float | None
    """Seconds from now after which the run ends as `DEADLINE_EXCEEDED`."""
    budget: Budget | None


def start_of(
    connection: Connection,
    prompt: Prompt,
    options: RunOptions,
    conversation: ConversationRef | None,
    deps: dict[str, Any] | None = None,
) -> CallMessage:
    """`deps` are from `deps_of`, for a caller that must tell its errors from those of the rest."""
    if conversation and options.get("message_history") is not None:
        raise TypeError("A conversation keeps its own history. Leave out message_history=.")
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        known = ", ".join(RunOptions.__annotations__)
        raise TypeError(f"Unknown argument {min(unknown)!r}. A run takes {known}.")
    given_id = options.get("correlation_id")
    start_id = new_id()
    correlation_id = start_id if given_id is None else check_correlation_id(given_id)
    if connection.transport.sends_pieces:
        check_size(prompt)
    state = _state(prompt, options)
    deps = deps_of(connection, options.get("deps")) if deps is None else deps
    seconds = check_seconds("deadline", options.get("deadline"))
    if (delay := options.get("delay")) is not None:
        check_delay("delay", delay)
    json_value(options.get("budget"), "The budget")
    return CallMessage(
        v=2 if conversation or delay else 1,
        conversation=conversation,
        correlation_id=correlation_id,
        frame_id=connection.namespace.derive_id("run", correlation_id),
        start_id=start_id,
        reply_to=Address(topic=connection.inbox.topic),
        emitter_node_kind="client",
        deps=deps,
        state=state,
        wants_state=True,
        digest=digest_of(correlation_id, state, deps, conversation),
        inbox=connection.inbox.topic,
        progress=options.get("progress") or None,
        not_before=connection.transport.now() + delay if delay else None,
        deadline=seconds and connection.transport.now() + seconds,
        budget=options.get("budget"),
    )


def request_of(connection: Connection, conversation: ConversationRef) -> CallMessage:
    """The message that reads or erases a conversation."""
    request_id = new_id()
    return CallMessage(
        v=2,
        conversation=conversation,
        correlation_id=request_id,
        frame_id=request_id,
        start_id=request_id,
        reply_to=Address(topic=connection.inbox.topic),
        emitter_node_kind="client",
        inbox=connection.inbox.topic,
    )


def _state(prompt: Prompt, options: RunOptions) -> State:
    author, instructions = options.get("author"), options.get("temp_instructions")
    content = content_of(prompt)
    for name, text in ("author", author), ("temp_instructions", instructions):
        if text is not None:
            check_text(name, text)
    history = History(options.get("message_history") or ())
    history.append(transcript.prompt(content, author))
    return State(message_history=history, temp_instructions=instructions)


def deps_of(connection: Connection, given: object) -> dict[str, Any]:
    factory, merged = connection.settings.deps_factory, dict[str, Any]()
    for what, deps in ("What deps_factory gives", factory() if factory else None), ("deps", given):
        if not isinstance(deps, Mapping | None):
            raise TypeError(
                f"{what} must be a dict of JSON values, not {type(deps).__name__}. For a model, "
                'pass model.model_dump(mode="json").'
            )
        merged |= deps or {}
    checked: dict[str, Any] = exact_json(merged, "deps")
    return checked


def digest_of(
    correlation_id: str, state: State, deps: dict[str, Any], conversation: ConversationRef | None
) -> str:
    """The same for a retry, which has built its messages anew and so stamped them later."""
    messages = [
        _timeless(message) | {"parts": list(map(_timeless, message["parts"]))}
        for message in raw_messages(state.message_history)
    ]
    fields = [correlation_id, messages, state.temp_instructions, deps]
    asked = json.dumps([*fields, conversation.id] if conversation else fields, sort_keys=True)
    return hashlib.blake2b(asked.encode(), digest_size=12).hexdigest()


def _timeless(fields: Mapping[str, Any]) -> dict[str, Any]:
    # A newer pydantic-ai writes more fields, which are empty unless they are used.
    return {name: held for name, held in fields.items() if name != "timestamp" and held is not None}

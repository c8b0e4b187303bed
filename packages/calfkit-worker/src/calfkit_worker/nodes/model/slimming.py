"""Messages in the short form that the journal and the history keep."""

from typing import Any

from pydantic_ai.messages import ModelMessage

from calfkit_core.content.history import encode_message
from calfkit_core.content.transcript import RawMessage

_DEFAULTS = {"state": "complete", "outcome": "success"}


def slim(message: ModelMessage) -> RawMessage:
    """Encode a message without what is empty, a default or said twice: most of a short one."""
    # A URL can hold a password, and timings belong in traces.
    raw = _without(encode_message(message), "provider_url", "request_timestamp", "duration")
    raw["parts"] = [_without(part) for part in raw["parts"]]
    details = _without(raw.pop("provider_details", {}), "timestamp")
    if raw.get("finish_reason") in ("stop", "tool_call"):
        details.pop("finish_reason", None)
    if details:
        raw["provider_details"] = details
    if usage := raw.get("usage"):
        counts = usage.get("details", {}).items()
        usage["details"] = {name: n for name, n in counts if n not in (0, usage.get(name))}
        raw["usage"] = {name: count for name, count in usage.items() if count}
    return raw


def _without(fields: dict[str, Any], *unwanted: str) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if name == "content" or (name not in unwanted and value not in (None, _DEFAULTS.get(name)))
    }

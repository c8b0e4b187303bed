"""What `prompt_from` is given, and what it may return."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pydantic_core import from_json

from calfkit_core.limits import check_conversation_id


@dataclass(frozen=True, slots=True)
class TriggerRecord:
    """Another producer's record, as `prompt_from` sees it. `timestamp` is in milliseconds."""

    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes
    headers: dict[str, bytes]

    def text(self) -> str:
        return self.value.decode("utf-8-sig")

    def json(self) -> Any:
        return from_json(self.text())


@dataclass(frozen=True, slots=True)
class Start:
    """What `prompt_from` returns when a record's run needs more than a prompt.

    Args:
        prompt: What `prompt_from` would otherwise return.
        deps: JSON values that tools, seams and `publish_as` can read. The model never sees them.
        conversation: The id of the agent's conversation that the run is a turn of.
    """

    prompt: Any
    _: KW_ONLY
    deps: Mapping[str, Any] | None = None
    conversation: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.deps, Mapping | None):
            raise TypeError(f"deps must be a dict of JSON values, not {type(self.deps).__name__}.")
        if self.conversation is not None:
            check_conversation_id(self.conversation)

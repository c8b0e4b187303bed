"""What `prompt_from` is given."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json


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

"""The pieces that an output is made of."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from calfkit_core.content.snapshot import Snapshot, digest
from calfkit_core.values import Frozen, is_users_value, json_text, json_value

_INVALID_CALL = "calf.invalid_call"
_RETRY = "calf.retry"


class _Part(Frozen):
    metadata: dict[str, Any] | None = None


class _Value(_Part):
    snapshot: str | None = Field(
        default=None,
        repr=False,
        # A part within some other value is plain data, which anyone may come to read.
        exclude_if=lambda snapshot: snapshot is None or is_users_value.get(),
        description="The typed value that this is the JSON of.",
    )

    def __eq__(self, other: object) -> bool:
        ignored = {"snapshot": None}
        return type(other) is type(self) and vars(self) | ignored == vars(other) | ignored

    def __hash__(self) -> int:
        return hash(tuple((vars(self) | {"snapshot": None}).values()))


class TextPart(_Value):
    """Text."""

    kind: Literal["text"] = "text"
    text: str

    def __init__(self, text: str, **fields: Any) -> None:
        super().__init__(**{"text": text, **fields})


class DataPart(_Value):
    """A JSON value."""

    kind: Literal["data"] = "data"
    data: Any = None

    def __init__(self, data: Any = None, **fields: Any) -> None:
        super().__init__(**{"data": data, **fields})


class FilePart(_Part):
    """A file, by address or by content. A string given as `data` is read as base64."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    kind: Literal["file"] = "file"
    media_type: str
    uri: str | None = None
    data: bytes | None = None

    def __init__(
        self,
        media_type: str,
        uri: str | None = None,
        data: bytes | str | None = None,
        **fields: Any,
    ) -> None:
        super().__init__(**{"media_type": media_type, "uri": uri, "data": data, **fields})


class ToolCallPart(_Part):
    """A request to run a tool."""

    kind: Literal["tool_call"] = "tool_call"
    tool_call_id: str
    tool_name: str
    kwargs: dict[str, Any] = Field(default_factory=dict)

    def __init__(
        self, tool_call_id: str, tool_name: str, kwargs: dict[str, Any] | None = None, **fields: Any
    ) -> None:
        named = {"tool_call_id": tool_call_id, "tool_name": tool_name, "kwargs": kwargs or {}}
        super().__init__(**{**named, **fields})


ContentPart: TypeAlias = Annotated[
    TextPart | DataPart | FilePart | ToolCallPart, Field(discriminator="kind")
]
"""One piece of an output."""


def retry_text_part(message: str) -> TextPart:
    """Make a result that the model sees as its call's error."""
    return TextPart(message, metadata={_RETRY: True})


def is_retry(parts: Sequence[ContentPart]) -> bool:
    return any(part.metadata and part.metadata.get(_RETRY) for part in parts)


def invalid_call_part(message: str) -> TextPart:
    """Make the result of a call that was not run, because the model wrote it wrongly."""
    return TextPart(message, metadata={_RETRY: True, _INVALID_CALL: True})


def is_invalid_call(parts: Sequence[ContentPart]) -> bool:
    return any(part.metadata and part.metadata.get(_INVALID_CALL) for part in parts)


def to_parts(value: Any, what: str = "The output") -> list[ContentPart]:
    """Turn a node's output into parts. Raises `ValueError` if JSON cannot hold it."""
    if value is None:
        return []
    if isinstance(value, _Part):
        value = [value]
    if isinstance(value, list | tuple) and value and all(isinstance(i, _Part) for i in value):
        parts = [_copy(part, what) for part in value]
        # A snapshot must not keep what has been redacted from the JSON.
        return parts if snapshot_of(parts) else without_snapshots(parts)
    plain = json_value(value, what)
    return [TextPart(plain) if isinstance(value, str) else DataPart(plain)]


def _copy(part: Any, what: str) -> Any:
    if isinstance(part, DataPart):  # Its data may nest as deep as a plain output may.
        data, metadata = json_value(part.data, what), json_value(part.metadata, what)
        return DataPart(data, metadata=metadata, snapshot=part.snapshot)
    if type(part) is FilePart and isinstance(part.data, bytes):  # Bytes need no copy, and are many.
        bare = _copy(part.model_copy(update={"data": None}), what)
        return bare.model_copy(update={"data": part.data})
    kept = {"snapshot": part.snapshot} if isinstance(part, TextPart) else {}
    return type(part).model_validate(json_value(part, what) | kept)


def value_of(parts: Sequence[ContentPart]) -> Any:
    """Undo `to_parts`: one part gives its content, several give a list."""
    values = [
        p.text if isinstance(p, TextPart) else p.data if isinstance(p, DataPart) else p
        for p in parts
    ]
    return values[0] if len(values) == 1 else values or None


def text_of(parts: Sequence[ContentPart]) -> str:
    return "\n".join(json_text(value_of([part])) for part in parts)


def least_size(parts: Sequence[ContentPart]) -> int:
    """The bytes that these take at the least, found without encoding them."""
    held = (p.data if isinstance(p, FilePart) else getattr(p, "text", None) for p in parts)
    return sum(len(each or "") for each in held)


def snapshot_of(parts: Sequence[ContentPart]) -> Snapshot | None:
    """Return an output's snapshot, unless its JSON was changed after that was taken."""
    match parts:
        case [TextPart(snapshot=str(text)) | DataPart(snapshot=str(text))]:
            with suppress(ValidationError):
                snapshot = Snapshot.model_validate_json(text)
                return snapshot if snapshot.of == digest(value_of(parts)) else None
    return None


def without_snapshots(parts: Sequence[ContentPart]) -> list[ContentPart]:
    return [
        part.model_copy(update={"snapshot": None}) if getattr(part, "snapshot", None) else part
        for part in parts
    ]


@lru_cache(maxsize=256)
def adapter_for(output_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(output_type)


def explain(error: ValidationError) -> str:
    """Say what was invalid, in one line that does not repeat the input."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        for problem in error.errors()[:10]
    )

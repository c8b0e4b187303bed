"""The one gate through which a user's value becomes JSON, and the base of every stored model."""

import json
import math
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json, to_json

from calfkit_core.limits import MAX_JSON_DEPTH, MAX_MESSAGE_DEPTH

is_users_value: ContextVar[bool] = ContextVar("is_users_value", default=False)
"""Whether `json_value` is at work. Pydantic's `context` would reach the user's serializers too."""


class Frozen(BaseModel):
    """An immutable model that ignores fields it does not know."""

    # Schemas are built on first use, which keeps `import calfkit` quick.
    model_config = ConfigDict(frozen=True, defer_build=True)


class Versioned(Frozen):
    """The top level of something that is stored in Kafka."""

    v: Literal[1, 2] = Field(default=1, description="2 where a reader of 1 would go wrong.")

    @field_validator("v", mode="before")
    @classmethod
    def _refuse_newer(cls, version: object) -> object:
        if isinstance(version, int) and version > 2:
            raise ValueError(f"format version {version} needs a newer Calfkit, as this one reads 2")
        return version

    def encode(self) -> bytes:
        return to_json(self, exclude_none=True)

    def encode_checked(self, max_depth: int = MAX_MESSAGE_DEPTH) -> bytes:
        """Encode, or raise a `ValueError` if a reader would refuse the result."""
        data = self.encode()
        try:
            self.model_validate_json(data)
        except ValidationError as error:
            raise ValueError(error.errors(include_input=False)[0]["msg"]) from None
        check_message_depth(data, max_depth)
        return data


def json_value(value: Any, what: str = "The value") -> Any:
    """Return a copy of `value` made of JSON types, or raise a `ValueError` that names `what`."""
    token = is_users_value.set(True)
    try:
        copy = from_json(to_json(value, inf_nan_mode="strings"))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{what} cannot be written as JSON: {error}") from None
    finally:
        is_users_value.reset(token)
    check_depth(copy, MAX_JSON_DEPTH, what)
    return copy


def exact_json(value: Any, what: str) -> Any:
    """Like `json_value`, but refuse what would be read back as something else."""
    return json_value(_exactly(value, what, what, MAX_JSON_DEPTH), what)


def _exactly(value: Any, what: str, where: str, levels: int) -> Any:
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if not isinstance(value, Mapping | list | tuple):
        kind = repr(value) if isinstance(value, float) else f"of type {type(value).__name__}"
        raise ValueError(
            f"{where} is {kind}, which JSON would not carry as it is. Give a string, a finite "
            "number, a boolean, None, or a list or dict of those."
        )
    if not levels:
        raise _too_deep(what, MAX_JSON_DEPTH)
    if not isinstance(value, Mapping):
        return [_exactly(item, what, f"{where}[{n}]", levels - 1) for n, item in enumerate(value)]
    if odd := [key for key in value if not isinstance(key, str)]:
        raise ValueError(f"{where} has a key of type {type(odd[0]).__name__}. Use strings.")
    return {k: _exactly(item, what, f"{where}[{k!r:.40}]", levels - 1) for k, item in value.items()}


def check_message_depth(data: bytes, limit: int = MAX_MESSAGE_DEPTH) -> None:
    """Refuse a message that could not be read back once a journal entry is wrapped around it."""
    if data.count(b"[") + data.count(b"{") > limit:
        check_depth(from_json(data), limit, "The message")


def check_depth(value: Any, limit: int, what: str) -> None:
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    raise _too_deep(what, limit)


def _too_deep(what: str, limit: int) -> ValueError:
    return ValueError(f"{what} is nested more than {limit} levels deep. Flatten it.")


def json_text(value: Any) -> str:
    """Return a string as it is, and any other JSON value as JSON."""
    return value if isinstance(value, str) else to_json(value).decode()


def same_json(one: Any, other: Any) -> bool:
    """Unlike `==`, this tells `1`, `1.0` and `True` apart."""
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def whole_text(text: str) -> str:
    """Join the halves of each surrogate pair, and put U+FFFD for a half that stands alone."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

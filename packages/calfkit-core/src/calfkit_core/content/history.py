"""A conversation that is kept as the JSON it arrived in, and decoded only when looked at."""

from collections.abc import Iterable, Mapping, MutableSequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema, from_json, to_json

from calfkit_core.content import transcript
from calfkit_core.content.transcript import RawMessage
from calfkit_core.events import Message, ToolCallSpec
from calfkit_core.optional import require
from calfkit_core.values import json_text, json_value

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage

HistoryItem: TypeAlias = "ModelMessage | Message | Mapping[str, Any]"

_KINDS = ("request", "response")
_NOT_A_MESSAGE = "A message needs 'role' and 'content', or pydantic-ai's 'kind' and 'parts'."


def decode_message(raw: RawMessage) -> "ModelMessage":
    message: ModelMessage = _adapter().validate_json(to_json([raw]))[0]
    return message


def encode_message(message: "ModelMessage") -> RawMessage:
    raw: RawMessage = _adapter().dump_python([message], mode="json")[0]
    return raw


def _adapter() -> Any:
    return require("pydantic_ai.messages", "Reading a history's messages").ModelMessagesTypeAdapter


@dataclass(slots=True, eq=False)
class Cell:
    """One message. It never changes, so histories share it, and so may cache what it gives."""

    raw: RawMessage
    cache: Any = None


@dataclass(slots=True, eq=False)
class _Lent:
    """A message that user code can reach, and may change in place once it is decoded."""

    cell: Cell
    message: "ModelMessage | None" = None
    pristine: RawMessage | None = None

    def read(self) -> "ModelMessage":
        if self.message is None:
            self.message = decode_message(self.cell.raw)
            self.pristine = encode_message(self.message)
        return self.message

    def settle(self) -> Cell:
        # An untouched message keeps its cell, with any field that this pydantic-ai would drop.
        if self.message is not None and (current := encode_message(self.message)) != self.pristine:
            self.cell, self.pristine = Cell(json_value(current, "A message")), current
        return self.cell


class History(MutableSequence["ModelMessage"]):
    """A list of pydantic-ai messages that can be passed on without pydantic-ai installed.

    It is built from `ModelMessage`s, their JSON, `calfkit.events.Message`s, or dicts with a
    `role` and `content`.
    """

    def __init__(self, messages: Iterable[HistoryItem] = ()) -> None:
        self._items: list[Cell | _Lent] = []
        self._lent = False
        self.extend(messages)

    @classmethod
    def from_json(cls, data: str | bytes) -> "History":
        """Read what `to_json()` or pydantic-ai's `all_messages_json()` wrote."""
        return cls(from_json(data))

    def to_json(self) -> str:
        return to_json(raw_messages(self)).decode()

    def to_messages(self) -> list[Message]:
        """Return the conversation as `calfkit.events.Message`s."""
        return [message for raw in raw_messages(self) for message in transcript.to_messages(raw)]

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> "ModelMessage": ...
    @overload
    def __getitem__(self, index: slice) -> "History": ...
    def __getitem__(self, index: int | slice) -> "ModelMessage | History":
        if not isinstance(index, slice):
            return self._lend(index).read()
        # As with a list, a message that is changed through a slice is changed here too.
        part = History()
        part._items, part._lent = [self._lend(i) for i in range(len(self))[index]], True
        return part

    def __setitem__(self, index: int | slice, value: Any) -> None:
        if isinstance(index, slice):
            given = History(value)
            self._items[index], self._lent = given._items, True
        else:
            self._items[index] = self._item(value)

    def __delitem__(self, index: int | slice) -> None:
        del self._items[index]

    def insert(self, index: int, value: HistoryItem) -> None:
        self._items.insert(index, self._item(value))

    def append(self, value: HistoryItem) -> None:
        self._items.append(self._item(value))

    def extend(self, values: Iterable[HistoryItem]) -> None:
        if isinstance(values, History):
            self._items += cells_of(values)
        elif isinstance(values, str | bytes | Mapping):
            raise TypeError("A history is a list of messages. For JSON, use History.from_json().")
        else:
            for value in values:
                self.append(value)

    def clear(self) -> None:
        self._items.clear()

    def reverse(self) -> None:
        self._items.reverse()

    def copy(self) -> "History":
        return self[:]

    __copy__ = copy

    def __add__(self, other: Iterable[HistoryItem]) -> "History":
        joined = History(self)
        joined.extend(other)
        return joined

    def __radd__(self, other: Iterable[HistoryItem]) -> "History":
        return History(other) + self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, History):
            return raw_messages(self) == raw_messages(other)
        return isinstance(other, list) and len(self) == len(other) and list(self) == other

    def __repr__(self) -> str:
        return f"<History of {len(self)} messages>"

    def _lend(self, index: int) -> _Lent:
        item = self._items[index]
        if isinstance(item, Cell):
            item = self._items[index] = _Lent(item)
            self._lent = True
        return item

    def _item(self, value: HistoryItem) -> Cell | _Lent:
        if isinstance(value, Mapping) and "role" in value:
            value = _neutral(value)
        if isinstance(value, Message):
            earlier = (i.raw if isinstance(i, Cell) else i.cell.raw for i in reversed(self._items))
            value = transcript.from_message(value, earlier)
        if isinstance(value, Mapping):
            if value.get("kind") not in _KINDS:
                raise ValueError(_NOT_A_MESSAGE)
            return _cell(json_value(dict(value), "A message"))
        if getattr(value, "kind", None) not in _KINDS:
            raise TypeError(f"A history holds messages, not {type(value).__name__}.")
        self._lent = True
        raw = encode_message(value)
        return _Lent(Cell(json_value(raw, "A message")), value, raw)

    @classmethod
    def __get_pydantic_core_schema__(cls, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        objects = core_schema.list_schema(core_schema.dict_schema(core_schema.str_schema()))
        return core_schema.json_or_python_schema(
            json_schema=core_schema.no_info_after_validator_function(
                lambda messages: history_of(map(_cell, messages)), objects
            ),
            python_schema=core_schema.no_info_plain_validator_function(cls),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda value: raw_messages(History(value)), return_schema=objects
            ),
        )


def cells_of(history: History) -> list[Cell]:
    """Return the messages as they now stand. An unchanged message gives the same cell again."""
    items, is_lent = history._items, history._lent  # noqa: SLF001 (users are shown no cells)
    if not is_lent:
        return items.copy()  # type: ignore[return-value]
    return [item if isinstance(item, Cell) else item.settle() for item in items]


def history_of(cells: Iterable[Cell]) -> History:
    history = History()
    history._items += cells  # noqa: SLF001
    return history


def raw_messages(history: History) -> list[RawMessage]:
    return [cell.raw for cell in cells_of(history)]


def _cell(raw: RawMessage) -> Cell:
    parts = raw.get("parts")
    if not ("kind" in raw and isinstance(parts, list) and all(isinstance(p, dict) for p in parts)):
        raise ValueError(_NOT_A_MESSAGE)
    return Cell(raw)


def _neutral(message: Mapping[str, Any]) -> Message:
    if not message.keys() & {"content", "tool_calls"}:
        raise ValueError(_NOT_A_MESSAGE)
    role: Any = str(message["role"]).strip().lower()
    return Message(
        "system" if role == "developer" else role,
        _text(message.get("content"), is_data=role == "tool"),
        tuple(map(_call, message.get("tool_calls") or ())),
        message.get("tool_call_id"),
        message.get("name"),
    )


def _text(content: Any, *, is_data: bool) -> str:
    match content:
        case None | str():
            return content or ""
        case [_, *_] if all(isinstance(b, Mapping) and b.get("type") == "text" for b in content):
            return "\n".join(str(block.get("text", "")) for block in content)
        case _ if is_data:
            return json_text(json_value(content, "A tool's result"))
    raise ValueError("A message's 'content' must be text. For files, use a ModelMessage.")


def _call(call: Any) -> ToolCallSpec:
    match call:
        # OpenAI nests what a `ToolCallSpec` has at the top.
        case {"id": str(call_id), "function": {"name": str(name), **rest}}:
            args = rest.get("arguments")
        case {"id": str(call_id), "name": str(name), **rest}:
            args = rest.get("args", rest.get("arguments"))
        case _:
            raise ValueError("Each of a message's 'tool_calls' needs an 'id' and a 'name'.")
    return ToolCallSpec(call_id, name, transcript.arguments_of({"args": args}))

"""Random output types, each with the JSON that a model might write for it."""

import dataclasses
import enum
import operator
import random
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial, reduce
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
    RootModel,
    SecretStr,
    computed_field,
    create_model,
    field_validator,
    model_validator,
)
from pydantic_core import core_schema
from typing_extensions import TypedDict


class Made(NamedTuple):
    kind: Any
    write: Callable[[], Any]


class Money:
    """A class that is neither pydantic's nor a dataclass."""

    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return type(other) is Money and other.cents == self.cents

    def __str__(self):
        return f"{self.cents} cents"

    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        as_cents = core_schema.plain_serializer_function_ser_schema(lambda money: money.cents)
        return core_schema.no_info_after_validator_function(
            cls, core_schema.int_schema(), serialization=as_cents
        )


def to_cents(dollars):
    return dollars * 100


def split(text):
    return text.split(",")


def mirrored(text):
    return text[::-1]


LEAVES = [
    (int, [0, -7, 2**70, "12"]),
    (float, [0.1, 3, -1e300]),
    (bool, [True, "false"]),
    (str, ["", "tea", "2030-01-02", "茶 🍵", '{"$": 0}']),
    (bytes, ["abc"]),
    (Decimal, ["9.90", "1E+3", 5]),
    (date, ["2030-01-02"]),
    (time, ["08:30:00", "23:59:59.000001+02:00"]),
    (datetime, ["2030-01-02T03:04:05", "2030-01-02T03:04:05.678+05:30", 1700000000]),
    (timedelta, ["P1DT2H", -1.5]),
    (UUID, ["12345678-1234-5678-1234-567812345678"]),
    (Path, ["a/b.txt"]),
    (pydantic.HttpUrl, ["https://example.com"]),
    (pydantic.Json[list[int]], ["[1, 2]"]),
    (Literal["a", 1, None], ["a", 1, None]),
    (Any, [None, 1.0, {"$": "tuple", "of": [1]}, [[]]]),
    (int | str, [1, "1"]),
    (Annotated[date | str, Field(union_mode="left_to_right")], ["2030-01-02", "soon"]),
    (Annotated[int, Field(lt=10), AfterValidator(to_cents)], [5]),
    (Annotated[list[str], BeforeValidator(split)], ["a,b"]),
    (Annotated[str, AfterValidator(mirrored)], ["abc"]),
    (set[int], [[], [3, 1, 3]]),
    (frozenset[date], [["2030-01-02"]]),
    (dict[int, Decimal], [{"1": "2.50"}]),
]
HIDING_LEAVES = [
    (SecretStr, ["hunter2"]),
    (Annotated[Decimal, PlainSerializer(lambda d: f"${d:.0f}")], ["4.25"]),
]


class Types:
    """Two of these with one seed make types that are alike, and share no class.

    Without `hides`, their JSON shows all of each field.
    """

    def __init__(self, seed, hides=True):
        self._leaves = LEAVES + HIDING_LEAVES * hides
        self._hides = hides
        self._random = random.Random(seed)
        self._pick = self._random.choice
        self._count = 0

    def output(self):
        if self._random.random() < 0.3:
            return self._twins()
        return self._pick([self._model, self._model, self._any])(3)

    def _name(self):
        self._count += 1
        return f"Type{self._count}"

    def _any(self, depth):
        simple = [self._leaf] * 5 + [self._enum]
        nested = [self._model, self._model, self._dataclass, self._typed_dict, self._root]
        nested += [self._list, self._dict, self._tuple, self._optional, self._tagged]
        return self._pick(simple + nested if depth else simple)(depth - 1 if depth else 0)

    def _leaf(self, depth):
        kind, samples = self._pick(self._leaves)
        return Made(kind, lambda: self._pick(samples))

    def _enum(self, depth):
        base, values = self._pick(
            [(enum.Enum, [1, "b"]), (enum.StrEnum, "xy"), (enum.IntEnum, [0, 2])]
        )
        kind = base(self._name(), {"A": values[0], "B": values[1]})
        return Made(kind, lambda: self._pick(values))

    def _list(self, depth):
        item = self._any(depth)
        return Made(list[item.kind], lambda: [item.write() for _ in range(self._pick([0, 1, 2]))])

    def _dict(self, depth):
        item = self._any(depth)
        return Made(dict[str, item.kind], lambda: {self._pick(["k", "$"]): item.write()})

    def _tuple(self, depth):
        a, b = self._any(depth), self._any(depth)
        named = NamedTuple(self._name(), [("a", a.kind), ("b", b.kind)])  # noqa: UP014
        return Made(self._pick([tuple[a.kind, b.kind], named]), lambda: [a.write(), b.write()])

    def _optional(self, depth):
        item = self._model(depth)
        return Made(item.kind | None, lambda: self._pick([None, item.write()]))

    def _root(self, depth):
        item = self._list(depth)
        return Made(create_model(self._name(), __base__=RootModel[item.kind]), item.write)

    def _members(self, depth):
        return {name: self._any(depth) for name in "abc"[: self._pick([1, 2, 3])]}

    def _typed_dict(self, depth):
        members = self._members(depth)
        kind = TypedDict(self._name(), {name: made.kind for name, made in members.items()})
        return Made(kind, lambda: {name: made.write() for name, made in members.items()})

    def _dataclass(self, depth):
        members = self._members(depth)

        def __post_init__(self):
            object.__setattr__(self, "runs", self.runs + 1)

        kind = dataclasses.make_dataclass(
            self._name(),
            [*((name, made.kind) for name, made in members.items()), ("runs", int, 0)],
            namespace={"__post_init__": __post_init__},
            frozen=self._pick([True, False]),
            slots=self._pick([True, False]),
        )
        return Made(kind, lambda: {name: made.write() for name, made in members.items()})

    def _tagged(self, depth):
        members = [self._model(depth, tag=tag) for tag in "pq"]
        kind = Annotated[members[0].kind | members[1].kind, Field(discriminator="tag")]
        return Made(kind, lambda: self._pick(members).write())

    def _twins(self):
        """A union of classes with the same fields. `write` gives the tool to call, too."""
        first = self._model(2)
        kinds = [create_model(self._name(), __base__=first.kind) for _ in range(3)]
        return Made(
            reduce(operator.or_, kinds),
            lambda: (f"final_result_{self._pick(kinds).__name__}", first.write()),
        )

    def _model(self, depth, tag=None):
        members, fields, keys = self._members(depth), {}, {}
        for name, made in members.items():
            options, keys[name] = self._pick(_namings(name, self._hides))
            fields[name] = made.kind, Field(**options)
        if tag:
            fields["tag"] = Literal[tag], ...
        base = self._pick([BaseModel, _Counting, _Computing, _Open, _Closed, _Wrapping])
        kind = create_model(self._name(), __base__=base, **fields)

        def write():
            data = {"tag": tag} if tag else {}
            for name, made in members.items():
                key, *inner = keys[name]
                data[key] = {inner[0]: made.write()} if inner else made.write()
            return data | getattr(base, "more", dict)()

        return Made(kind, write)


def _namings(name, hides):
    other = name.upper()
    return [
        ({}, [name]),
        ({}, [name]),
        ({"alias": other}, [other]),
        ({"validation_alias": other}, [other]),
        ({"serialization_alias": other}, [name]),
        ({"validation_alias": AliasChoices(f"{other}1", f"{other}2")}, [f"{other}2"]),
        ({"validation_alias": AliasPath(other, "in")}, [other, "in"]),
        ({"exclude": hides}, [name]),
    ]


class _Counting(BaseModel):
    runs: int = 0
    _seen: list = PrivateAttr(default_factory=list)

    @model_validator(mode="after")
    def count(self):
        self.runs += 1
        self._seen.append(date(2030, 1, self.runs))
        return self


class _Computing(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    cents: int = Field(default=1, validate_default=True)

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100

    @computed_field
    @property
    def euros(self) -> float:
        return self.cents / 100


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")

    @staticmethod
    def more():
        return {"unasked": [1, {"x": None}]}


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", use_enum_values=True, validate_assignment=True)


class _Wrapping(BaseModel):
    @pydantic.model_serializer(mode="wrap")
    def in_an_envelope(self, plain):
        return {"envelope": plain(self)}


def anatomy(value, private=True):
    """All that there is to a value, with each class as its name."""
    within = partial(anatomy, private=private)
    match value:
        case BaseModel():
            inner = dict(vars(value)), value.model_extra, private and value.__pydantic_private__
            inner = *inner, value.model_fields_set
        case enum.Enum():
            inner = value.name
        case _ if dataclasses.is_dataclass(value):
            inner = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        case dict():
            return type(value).__name__, [(within(k), within(v)) for k, v in value.items()]
        case list() | tuple():
            return type(value).__name__, [within(item) for item in value]
        case set() | frozenset():
            return type(value).__name__, sorted(map(repr, value))
        case SecretStr():
            inner = value.get_secret_value()
        case _:
            return type(value).__name__, str(value)
    return type(value).__name__, within(inner)

"""Outputs that together have every tag and note of a snapshot. Golden files name this module."""

import ipaddress
import re
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic
from pydantic import AfterValidator, BaseModel, PlainSerializer, SecretStr, model_serializer


class Colour(Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int


class Drawer(BaseModel):
    colour: Colour
    corner: Point
    _things: list[Any] = pydantic.PrivateAttr(default_factory=list)


def full_drawer():
    drawer = Drawer(colour=Colour.RED, corner=Point(1, 2))
    drawer._things = [
        *(float("inf"), 1 + 2j, Decimal("1.50"), Fraction(1, 3), UUID(int=7), b"\xff\x00"),
        *(url("https://shop.example/a") for url in (pydantic.AnyUrl, pydantic.AnyHttpUrl)),
        pydantic.HttpUrl("https://shop.example/a"),
        *map(ipaddress.ip_address, ("192.0.2.1", "2001:db8::1")),
        *map(ipaddress.ip_network, ("192.0.2.0/24", "2001:db8::/32")),
        *(date(2031, 3, 29), time(8, 30), timedelta(1, 2, 3)),
        datetime(2031, 3, 29, 8, tzinfo=ZoneInfo("Europe/Oslo")),
        *(Path("orders/7.txt"), re.compile("a+", re.IGNORECASE)),
        *(SecretStr("1234"), pydantic.SecretBytes(b"1234"), pydantic.Secret(1234)),
        *((1, 2), {1}, frozenset({1}), deque([1])),
        *({1: "one"}, {"$": "plain"}, OrderedDict(a=1), Counter(a=2)),
    ]
    return drawer


class Loose(BaseModel, extra="allow"):
    name: str


class Code(str):
    """No snapshot can hold a subclass of `str`."""


Coded = Annotated[str, AfterValidator(Code), PlainSerializer(str)]


class Parcel(BaseModel):
    code: Coded
    grams: Annotated[int, AfterValidator(lambda kilos: kilos * 1000)]


class Wrapped(BaseModel):
    cents: Annotated[int, PlainSerializer(lambda cents: cents / 100)]

    @model_serializer(mode="wrap")
    def wrap(self, fields):
        return {"price": fields(self)}


@dataclass
class Refund:
    order: int


@dataclass
class Return:
    order: int


OUTPUTS = {
    "tags": (Drawer, full_drawer()),
    "extra": (Loose, Loose(name="Ada", born=date(1815, 12, 10), pin=SecretStr("1234"))),
    "foreign field": (Parcel, Parcel(code="x7", grams=2)),
    "foreign": (Coded, Code("x7")),
    "reshaped": (Wrapped, Wrapped(cents=250)),
    "label": (Refund | Return, Return(7)),
    "withheld item": (tuple[date, SecretStr], (date(2031, 3, 29), SecretStr("1234"))),
}
"""By name, a type and a value of it."""

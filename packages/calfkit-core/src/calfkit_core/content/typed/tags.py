"""The types beyond JSON's that a snapshot can hold, each under its tag."""

import ipaddress
import re
from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import pydantic
from pydantic_core import to_json

SECRETS: dict[str, type] = {
    "secret": pydantic.SecretStr,
    "secret_bytes": pydantic.SecretBytes,
    "secret_value": pydantic.Secret,
}
MASK = to_json(pydantic.SecretStr("any"))
"""The JSON of every secret."""
COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}
MAPPINGS: dict[str, type] = {"ordered_dict": OrderedDict, "counter": Counter}


class Leaf(NamedTuple):
    kind: type
    write: Callable[[Any], Any]
    read: Callable[[Any], Any]


@cache
def leaves() -> dict[str, Leaf]:
    """Made on first use, since pydantic's URLs are slow to import."""
    as_text: list[type] = [float, complex, Decimal, Fraction, UUID, pydantic.AnyUrl]
    as_text += [pydantic.AnyHttpUrl, pydantic.HttpUrl, ipaddress.IPv4Address, ipaddress.IPv6Address]
    as_text += [ipaddress.IPv4Network, ipaddress.IPv6Network]
    return {
        **{kind.__name__: Leaf(kind, str, kind) for kind in as_text},
        **{k.__name__: Leaf(k, k.isoformat, k.fromisoformat) for k in (date, time)},
        "datetime": Leaf(datetime, _with_zone, _in_zone),
        "timedelta": Leaf(
            timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda t: timedelta(*t)
        ),
        "bytes": Leaf(bytes, lambda data: b64encode(data).decode(), b64decode),
        "path": Leaf(type(Path()), str, Path),
        "pattern": Leaf(re.Pattern, lambda p: [p.pattern, p.flags], lambda p: re.compile(*p)),
    }


@cache
def tags() -> dict[type, str]:
    kinds = {tag: leaf.kind for tag, leaf in leaves().items()} | SECRETS | COLLECTIONS | MAPPINGS
    return {kind: tag for tag, kind in kinds.items()}


def _with_zone(at: datetime) -> str:
    key = at.tzinfo.key if isinstance(at.tzinfo, ZoneInfo) else None
    return f"{at.isoformat()} {key}" if key else at.isoformat()


def _in_zone(text: str) -> datetime:
    iso, _, key = text.partition(" ")
    at = datetime.fromisoformat(iso)
    with suppress(ZoneInfoNotFoundError):
        return at.astimezone(ZoneInfo(key)) if key else at
    return at

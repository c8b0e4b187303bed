"""A value that is too large for one record is written as pieces, and then a head."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, ValidationError

from calfkit_core.limits import MAX_ENCODED_BYTES
from calfkit_core.values import Frozen, Versioned

PIECE_HEADER = "calf.piece"
PIECE_BYTES = 512 * 1024
"""Half of what a broker takes by default, which leaves room for keys, headers and framing."""

# A head is known by its value, since an older worker that passes one on drops its headers.
_HEAD_START = b'{"v":2,"pieces":{'


class Pieces(Frozen):
    """Where a value lies, in the partition of its head."""

    offsets: list[Annotated[int, Field(ge=0)]] = Field(min_length=1)
    size: int = Field(gt=0, le=MAX_ENCODED_BYTES)
    sha256: str


class Head(Versioned):
    """Stands for a value. If that is a message, it also has the fields needed to answer for it."""

    model_config = ConfigDict(extra="allow")

    v: Literal[2] = 2
    pieces: Pieces


def is_head(value: bytes | None) -> bool:
    return value is not None and value.startswith(_HEAD_START)


def pieces_of(value: bytes | None) -> Pieces | None:
    try:
        return Head.model_validate_json(value).pieces if value and is_head(value) else None
    except ValidationError:
        return None

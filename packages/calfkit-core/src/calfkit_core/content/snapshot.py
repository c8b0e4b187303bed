"""The stored form of a snapshot.

A value is written as itself if it is JSON. Anything else is an object with the key `$`, which is a
tag from `tags.py` with the content under `of`, or else an index into `classes` beside the fields.
"""

import hashlib
from typing import Any

from pydantic import Field
from pydantic_core import to_json

from calfkit_core.values import Frozen

TAG, CONTENT, KEYS = "$", "of", "keys"
UNSET, EXTRA, PRIVATE = "$unset", "$extra", "$private"
FOREIGN = "$foreign"
"""Lists the fields that hold a class which no snapshot can."""
WITHHELD = "$withheld"
"""Lists what was cut from an object. As a tag, it stands for a value that was cut."""
DICT, ENUM, NAMED_TUPLE = "dict", "enum", "named_tuple"


def digest(value: Any) -> str:
    return hashlib.sha256(to_json(value)).hexdigest()[:12]


class Slot(Frozen):
    """How a field, or the whole output, is declared."""

    digest: str | None = Field(default=None, description="Of its type, constraints and validators.")
    validators: frozenset[str] = frozenset()
    key: str | None = Field(default=None, description="Its key in the JSON.")
    reshaped: bool = Field(default=False, description="A serializer of the user's wrote its JSON.")


class ClassInfo(Frozen):
    """A model or a dataclass."""

    lineage: list[str] = Field(description="Its name, and then those of its bases.")
    qualname: str
    module: str
    fields: dict[str, Slot]
    validators: frozenset[str] = frozenset()
    reshaped: bool = False


class Snapshot(Frozen):
    """`value` is left out if the JSON is all there is to it."""

    of: str = Field(description="A digest of the JSON that it stands beside.")
    slot: Slot = Slot()
    value: Any = None
    is_foreign: bool = Field(default=False, description="No snapshot can hold the value.")
    classes: list[ClassInfo] = Field(default_factory=list)
    declared: list[str] = Field(
        default_factory=list, description="The names of all classes in the writer's type."
    )
    label: str | None = Field(default=None, description="Its class, if JSON leaves that in doubt.")

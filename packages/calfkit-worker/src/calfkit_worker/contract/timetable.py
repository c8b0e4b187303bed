"""A schedule's rule, and what each of its runs is given."""

from dataclasses import dataclass
from typing import Any

from calfkit_core.formats.rows import TickRule


@dataclass(frozen=True)
class Timetable:
    rule: TickRule
    prompt: Any
    deps: dict[str, Any]

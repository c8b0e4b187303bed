"""Handles that name other nodes. They are resolved in the directory on each turn."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from calfkit_core.limits import check_flag, check_node_name, check_tool_name

_T = TypeVar("_T")


@dataclass(frozen=True, init=False)
class _Named:
    names: tuple[str, ...]
    discover: bool

    def __init__(
        self, *positional: str, names: Sequence[str] | None = None, discover: bool = False
    ) -> None:
        check = check_tool_name if isinstance(self, Tools) else check_node_name
        chosen = _chosen(self, positional, names, discover)
        object.__setattr__(self, "names", tuple(dict.fromkeys(map(check, chosen))))
        object.__setattr__(self, "discover", discover)


class Tools(_Named):
    """Deployed tool nodes, by name, or with `discover=True` every one that is online."""


@dataclass(frozen=True, init=False)
class Messaging(_Named):
    """Agents that may be consulted. The answer comes back, and this agent keeps the run.

    A peer takes one run's turns one at a time. With `parallel=True`, its consults overlap.
    """

    parallel: bool

    def __init__(
        self,
        *positional: str,
        names: Sequence[str] | None = None,
        discover: bool = False,
        parallel: bool = False,
    ) -> None:
        super().__init__(*positional, names=names, discover=discover)
        object.__setattr__(self, "parallel", check_flag("parallel", parallel))


class Handoff(_Named):
    """Agents that may take the run over. They answer the caller."""


@dataclass(frozen=True)
class Toolbox:
    """One entry of `Toolboxes`. `include` picks tools by the names that their server gives them."""

    name: str
    include: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_tool_name(self.name)
        if self.include is not None:
            include = [self.include] if isinstance(self.include, str) else self.include
            object.__setattr__(self, "include", tuple(dict.fromkeys(include)))


MCPToolbox = Toolbox
"""Another name for `Toolbox`."""


@dataclass(frozen=True, init=False)
class Toolboxes:
    """Deployed toolboxes, by name, or with `discover=True` every one that is online."""

    entries: tuple[Toolbox, ...]
    discover: bool

    def __init__(
        self,
        *positional: str | Toolbox,
        entries: Sequence[str | Toolbox] | None = None,
        discover: bool = False,
    ) -> None:
        chosen = _chosen(self, positional, entries, discover)
        boxes = tuple(entry if isinstance(entry, Toolbox) else Toolbox(entry) for entry in chosen)
        refuse_repeats((box.name for box in boxes), "toolbox")
        object.__setattr__(self, "entries", boxes)
        object.__setattr__(self, "discover", discover)


def refuse_repeats(names: Iterable[str], what: str) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(f"The {what} {name!r} is declared twice. Remove or rename one.")
        seen.add(name)


def select(handles: Sequence[_Named], live: Mapping[str, _T], missing: list[str]) -> dict[str, _T]:
    """Return what the handles pick from `live`, and add to `missing` the names that it lacks."""
    if any(handle.discover for handle in handles):
        return dict(live)
    names = [name for handle in handles for name in handle.names]
    missing += [name for name in names if name not in live]
    return {name: live[name] for name in names if name in live}


def _chosen(
    handle: object, positional: Sequence[_T], listed: Sequence[_T] | None, discover: bool
) -> Sequence[_T]:
    kind = type(handle).__name__
    if positional and listed is not None:
        raise ValueError(f"Give {kind} its names by position or by keyword, not both.")
    chosen = [listed] if isinstance(listed, str) else list(positional or listed or ())
    if bool(chosen) == bool(discover):
        raise ValueError(f"{kind} takes either names or discover=True, and exactly one of them.")
    return chosen  # type: ignore[return-value]

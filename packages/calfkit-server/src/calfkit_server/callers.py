"""Who is calling, and the ids that are theirs."""

import base64
import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from calfkit_core.ids import new_id
from calfkit_core.limits import check_approver, check_flag
from calfkit_core.values import exact_json


@dataclass(frozen=True)
class Caller:
    """A login, as your `authenticate` function gives it.

    Args:
        id: Names the login. Its runs and conversations belong to this, so never reuse one.
        deps: JSON values for each run that it starts.
        agents: The names that it may call. `None` is all of them.
        operator: It may see and control every run, with its arguments and results, and approve.
    """

    id: str
    deps: Mapping[str, Any] | None = field(default=None, repr=False)
    agents: Collection[str] | None = None
    operator: bool = False

    def __post_init__(self) -> None:
        try:
            check_approver(self.id)
        except ValueError:
            raise ValueError(
                f"A Caller's id is a string of 1 to 256 printable characters, not {self.id!r:.80}."
            ) from None
        check_flag("operator", self.operator)
        if not isinstance(self.deps, Mapping | None):
            raise TypeError(f"A Caller's deps are a dict, not {type(self.deps).__name__}.")
        exact_json(self.deps, "A Caller's deps")
        if isinstance(self.agents, str) or not isinstance(self.agents, Collection | None):
            raise TypeError(f"A Caller's agents are a list of names, not {self.agents!r:.80}.")

    def may_call(self, agent: str) -> bool:
        return self.agents is None or agent in self.agents


class Scope:
    """Keeps one caller's run ids and conversation ids apart from every other's.

    In the mesh each begins with `prefix`. One that the caller chose goes on with a dot, and is
    shown to them as they chose it. One that the server made is the same for whoever looks.
    """

    def __init__(self, caller_id: str) -> None:
        digest = hashlib.blake2b(caller_id.encode(), digest_size=10).digest()
        self.prefix = base64.b32encode(digest).decode().lower()

    def new_id(self) -> str:
        return f"{self.prefix}-{new_id()}"

    def owns(self, in_mesh: str) -> bool:
        return in_mesh.startswith((f"{self.prefix}.", f"{self.prefix}-"))

    def in_mesh(self, given: str) -> str:
        return given if self.owns(given) else f"{self.prefix}.{given}"

    def shown(self, in_mesh: str) -> str:
        return in_mesh.removeprefix(f"{self.prefix}.")

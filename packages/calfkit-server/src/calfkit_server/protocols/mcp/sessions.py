"""A session of the versions before 2026. Its id holds all of it, so any server can go on."""

from dataclasses import dataclass

from mcp import types

from calfkit_core.ids import derive_id, new_id
from calfkit_server.callers import Caller
from calfkit_server.errors import Refusal


@dataclass(frozen=True)
class Session:
    """It grants nothing: each request has only the rights of its own login."""

    name: str
    takes_forms: bool = False

    @classmethod
    def read(cls, id: str | None, caller: Caller) -> "Session":
        """A request with no id is a session by itself."""
        if id is None:
            return cls(new_id())
        name, _, rest = id.partition(".")
        session = cls(name, takes_forms=rest.startswith("1"))
        if session.id_for(caller) != id:
            raise Refusal(404, "not_found", "There is no such session for this login.")
        return session

    def id_for(self, caller: Caller) -> str:
        facts = f"{self.name}.{self.takes_forms:d}"
        return f"{facts}.{derive_id(facts, caller.id)}"

    def prefix_of(self, request: types.RequestId) -> str:
        """How the id of a call's run begins, by which a cancel finds it."""
        return f"mcp-{derive_id(self.name, request)}-"

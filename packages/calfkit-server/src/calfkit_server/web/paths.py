"""Where a request is aimed."""

from fastapi.routing import APIRoute
from starlette.datastructures import QueryParams
from starlette.routing import Match
from starlette.types import Scope


def path_in_app(scope: Scope) -> str:
    """Leave out where the app is mounted."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return (path.removeprefix(root) if f"{path}/".startswith(f"{root}/") else path) or "/"


class IdRoute(APIRoute):
    """Lets a path name any id.

    A slash that is sent as `%2F` belongs to the id, whatever follows it. HTTP clients drop `.` and
    `..` from a path, however they are encoded, so `-` there stands for the query's `id`.
    """

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        after_id = self.path.partition("{id:path}")[2].count("/")
        segments = (scope.get("raw_path") or b"").lower().split(b"/")
        if after_id and any(b"%2f" in segment for segment in segments[-after_id:]):
            return Match.NONE, {}
        match, found = super().matches(scope)
        if (params := found.get("path_params", {})).get("id") == "-":
            params["id"] = QueryParams(scope["query_string"]).get("id") or "-"
        return match, found

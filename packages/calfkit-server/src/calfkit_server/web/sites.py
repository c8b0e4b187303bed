"""Keeps other sites from acting through a browser that can reach this server."""

from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.requests import Request

from calfkit_server.errors import Refusal

_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1"})
_READS = ("GET", "HEAD")


class Sites:
    """The names that this server goes by, and the other sites whose pages may call it."""

    def __init__(self, hosts: Collection[str], origins: Collection[str]) -> None:
        for name, given in ("allowed_hosts", hosts), ("allowed_origins", origins):
            if isinstance(given, str):
                raise TypeError(f"{name} is a list, as in [{given!r:.80}].")
        self._hosts = _LOOPBACK | {_checked_host(host) for host in hosts}
        self.origins = [_checked_origin(origin) for origin in origins]

    def check(self, request: Request) -> None:
        host = request.headers.get("host", "").strip().lower()
        # A name that a stranger has pointed at this machine is not the address that it listens on.
        address = (request.scope.get("server") or [None])[0]
        if (name := _name_of(host)) is None or not (name in self._hosts or name == address):
            raise Refusal(
                421,
                "unknown_host",
                f"This server does not go by the name {host!r:.80}. If it should, add the name to "
                "allowed_hosts, or to `ck serve --allow-host`.",
            )
        origin = request.headers.get("origin", "").lower()
        if origin in self.origins or origin in (f"http://{host}", f"https://{host}"):
            return
        is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if origin or (is_foreign and request.method not in _READS):
            raise Refusal(
                403,
                "foreign_origin",
                f"Pages of {origin or 'other sites'!r:.80} may not call this server. If they "
                "should, add the site to allowed_origins, or to `ck serve --allow-origin`.",
            )


def _name_of(host: str) -> str | None:
    try:
        parts = urlsplit(f"//{host}")
        is_bare = parts.netloc == host and parts.username is None and (parts.port or 0) >= 0
    except ValueError:
        return None
    return (parts.hostname or "").removesuffix(".") or None if is_bare else None


def _checked_host(given: str) -> str:
    host = given.strip().lower().rpartition("://")[2].rstrip("/")
    name = _name_of(f"[{host}]" if host.count(":") > 1 and "[" not in host else host)
    if name is None or not name.isascii() or set(name) & set("*, "):
        raise ValueError(
            f"{given!r:.80} is not a host's name. Give one such as 'desk.example.com'."
        )
    return name


def _checked_origin(given: str) -> str:
    scheme, _, host = given.strip().lower().rstrip("/").partition("://")
    if scheme not in ("http", "https") or _name_of(host) is None or set(host) & set("*, "):
        raise ValueError(
            f"{given!r:.80} is not an origin. Give one such as 'https://shop.example.com'."
        )
    return f"{scheme}://{host.removesuffix(':443' if scheme == 'https' else ':80')}"

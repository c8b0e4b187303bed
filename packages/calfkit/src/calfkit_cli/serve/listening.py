"""The address that a server listens on, and its link."""

import errno
import socket
from contextlib import suppress
from importlib.util import find_spec
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from calfkit_cli.output.problems import Problem, UsageProblem

MISSING_EXTRA = (
    "The server extra is not installed. Run `pip install packages/calfkit-server` in Calfkit's "
    "checkout."
)
_BACKLOG = 2048


class Address(NamedTuple):
    host: str = "127.0.0.1"
    port: int = 8000

    @classmethod
    def parse(cls, given: str) -> "Address":
        """Take `host:port`, either alone, or the URL that they make."""
        text = given.strip().lower().removeprefix("http://").removesuffix("/")
        text = f"{cls().host}:{text}" if text.isdigit() else text
        with suppress(ValueError):
            parts = urlsplit(f"//{text}")
            is_bare = parts.netloc == text and parts.username is None and not text.endswith(":")
            if parts.hostname and is_bare and text.isascii() and " " not in text:
                return cls(parts.hostname, cls().port if parts.port is None else parts.port)
        raise UsageProblem(
            f"--bind {given!r:.80} is not an address. Write host:port, as in 127.0.0.1:8000, "
            "[::1]:8000, or 0.0.0.0:8000 for every interface."
        )

    @property
    def is_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def has_server() -> bool:
    return find_spec("calfkit_server") is not None


def require_server() -> None:
    if not has_server():
        raise Problem(MISSING_EXTRA)


def listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # A name that cannot be encoded is a TypeError.
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            advice = "Stop what is using it, or choose another with --bind."
            raise Problem(f"The port of {address} is taken. {advice}") from None
        advice = "Give --bind an address of this machine, and a port that this user may use."
        raise Problem(f"Cannot listen on {address}. {advice} ({error})") from None


def listen_nearby(port: int = Address().port) -> socket.socket:
    """Listen on loopback, at this port if it is free."""
    try:
        return listen(Address(port=port))
    except Problem:
        return listen(Address(port=0))


def link_to(listener: socket.socket, token: str | None = None) -> str:
    """A browser sends the part after `#` to no server, so no log has it."""
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{Address(host, port)}/" + (f"#token={token}" if token else "")

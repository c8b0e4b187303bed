"""Broker addresses, as people write them."""

import os
import re
from collections.abc import Iterable

from calfkit_core.exceptions import BrokerAddressError, Remedy
from calfkit_core.redaction import redact

_ADDRESS = re.compile(
    r"(?:(?:kafka|plaintext|tcp)://)?(?P<host>[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?/?"
)


def parse_servers(urls: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return `host:port` pairs from `urls`, or else `CALFKIT_MESH_URL`, or else localhost."""
    if urls is None:
        urls = os.environ.get("CALFKIT_MESH_URL", "").strip() or "localhost"
    text = urls if isinstance(urls, str) else ",".join(urls)
    words = re.findall(r"""[^\s,;"']+""", text.lower())
    if not words:
        raise ValueError("No broker address was given. Pass one such as 'localhost:9092'.")
    return tuple(dict.fromkeys(map(_address, words)))


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def _address(word: str) -> str:
    found = _ADDRESS.fullmatch(word)
    if not found or not 0 < int(found["port"] or 9092) < 65536:
        shown = redact(word) if "://" in word else word.rpartition("@")[2]
        raise BrokerAddressError(f"{shown!r:.80} is not a broker address.", Remedy.WRITE_ADDRESS)
    return f"{found['host']}:{int(found['port'] or 9092)}"

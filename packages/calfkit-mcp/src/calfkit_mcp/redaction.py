"""Keeps what a server was configured with out of logs and faults."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from urllib.parse import unquote

import httpx2

from calfkit_core.faults import redact
from calfkit_mcp.parameters import ServerParameters, StdioServerParameters

# Hiding a value such as "1" or "true" would garble every message.
_SHORTEST_SECRET = 6
_SHORTEST_KEY_IN_A_PATH = 16
# These quote whole URLs, and whatever a server sent.
_LIBRARY_LOGGERS = ("httpx2", "mcp.client.stdio", "mcp.client.streamable_http")


class Secrets(logging.Filter):
    def __init__(self, parameters: ServerParameters) -> None:
        super().__init__()
        # Word by word, since a token is quoted without its "Bearer", and a key line by line.
        found = {piece for value in _values(parameters) for piece in (value, *value.split())}
        kept = (piece for piece in found - {"Bearer"} if len(piece) >= _SHORTEST_SECRET)
        self.values = sorted(kept, key=len, reverse=True)

    def hide(self, text: str) -> str:
        return redact(text, self.values)

    @contextmanager
    def out_of_library_logs(self) -> Iterator[None]:
        with ExitStack() as stack:
            for logger in map(logging.getLogger, _LIBRARY_LOGGERS):
                logger.addFilter(self)
                stack.callback(logger.removeFilter, self)
            yield

    def filter(self, record: logging.LogRecord) -> bool:
        text = logging.Formatter().format(record)
        if (hidden := self.hide(text)) != text:
            record.msg = record.message = hidden
            record.args = record.exc_info = record.exc_text = None
        return True


def _values(parameters: ServerParameters) -> Iterator[str]:
    if isinstance(parameters, StdioServerParameters):
        yield from (parameters.env or {}).values()
        return
    yield from (parameters.headers or {}).values()
    if isinstance(parameters.auth, tuple):
        yield parameters.auth[1]
    url = httpx2.URL(parameters.url)
    path, _, query = url.raw_path.decode().partition("?")
    for piece in (
        *url.userinfo.decode().split(":")[-1:],
        *(segment for segment in path.split("/") if len(segment) >= _SHORTEST_KEY_IN_A_PATH),
        *(pair.split("=", 1)[-1] for pair in query.split("&")),
    ):
        yield from (piece, unquote(piece))

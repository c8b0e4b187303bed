"""Keeps what a server was configured with out of logs and faults."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from calfkit_core.redaction import HideSecrets, secrets_among, secrets_in_url
from calfkit_mcp.parameters import ServerParameters, StdioServerParameters

# These quote whole URLs, and whatever a server sent.
_LIBRARY_LOGGERS = ("httpx2", "mcp.client.stdio", "mcp.client.streamable_http")


class Secrets(HideSecrets):
    def __init__(self, parameters: ServerParameters) -> None:
        super().__init__(secrets_among(_values(parameters)))

    @contextmanager
    def out_of_library_logs(self) -> Iterator[None]:
        with ExitStack() as stack:
            for logger in map(logging.getLogger, _LIBRARY_LOGGERS):
                logger.addFilter(self)
                stack.callback(logger.removeFilter, self)
            yield


def _values(parameters: ServerParameters) -> Iterator[str]:
    if isinstance(parameters, StdioServerParameters):
        yield from (parameters.env or {}).values()
        return
    yield from (parameters.headers or {}).values()
    if isinstance(parameters.auth, tuple):
        yield parameters.auth[1]
    yield from secrets_in_url(str(parameters.url))

"""How to reach an MCP server."""

import codecs
import os
import re
from dataclasses import field
from pathlib import Path
from typing import Annotated, TypeAlias

import httpx2
from pydantic import BeforeValidator, ConfigDict, Field, StringConstraints, field_validator
from pydantic.dataclasses import dataclass

_CONFIG = ConfigDict(
    arbitrary_types_allowed=True,
    coerce_numbers_to_str=True,
    extra="forbid",
    hide_input_in_errors=True,  # The input may be a secret.
)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)

_Seconds: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Trimmed: TypeAlias = Annotated[str, StringConstraints(strip_whitespace=True)]
_Word: TypeAlias = Annotated[
    str, BeforeValidator(lambda word: os.fspath(word) if isinstance(word, os.PathLike) else word)
]


@dataclass(frozen=True, repr=False, config=_CONFIG)
class StdioServerParameters:
    """A server that the worker runs as a child process. No shell is involved.

    Args:
        env: Added to `HOME`, `LOGNAME`, `PATH`, `SHELL`, `TERM` and `USER`, which are all that
            the server inherits.
        timeout: Seconds that a call may take.
    """

    command: _Word
    args: list[_Word] = field(default_factory=list)
    env: dict[str, _Word] | None = None
    cwd: str | Path | None = None
    encoding: str = "utf-8"
    timeout: _Seconds = 300.0

    def __repr__(self) -> str:
        return f"<StdioServerParameters {self.command!r}>"

    @field_validator("command")
    @classmethod
    def _check_command(cls, command: str) -> str:
        if not command.strip():
            raise ValueError("give the program that runs the server")
        return command.strip()

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"{encoding!r:.40} is not an encoding, as 'utf-8' is") from None


@dataclass(frozen=True, repr=False, config=_CONFIG)
class StreamableHttpParameters:
    """A server that is reached over Streamable HTTP.

    Args:
        timeout: Seconds that a call, or connecting, may take.
        auth: An `httpx2.Auth`, such as the MCP SDK's OAuth providers, or a user and a password.
    """

    url: _Trimmed
    headers: dict[_Trimmed, _Trimmed] | None = None
    timeout: _Seconds = 30.0
    auth: httpx2.Auth | tuple[str, str] | None = None

    def __repr__(self) -> str:
        return f"<StreamableHttpParameters {address_of(self)!r}>"

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        try:
            parsed = httpx2.URL(url)
        except httpx2.InvalidURL:
            parsed = httpx2.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise ValueError("give a whole URL, such as 'http://localhost:8000/mcp'")
        return url

    @field_validator("headers")
    @classmethod
    def _check_headers(cls, headers: dict[str, str] | None) -> dict[str, str] | None:
        for name, value in (headers or {}).items():
            if not _HEADER_NAME.fullmatch(name):
                raise ValueError("a header's name has no spaces or colons, as in 'X-Api-Key'")
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"the value of {name!r} must be one line of ASCII")
        return headers


ServerParameters: TypeAlias = StdioServerParameters | StreamableHttpParameters


def address_of(parameters: ServerParameters) -> str:
    """Name a server without its arguments, path or query, any of which may hold a key."""
    if isinstance(parameters, StdioServerParameters):
        return parameters.command
    url = httpx2.URL(parameters.url)
    return f"{url.scheme}://{url.netloc.decode()}"

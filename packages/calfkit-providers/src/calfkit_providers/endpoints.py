"""Where a model client's requests go, and which key may go there with them."""

import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from calfkit_core.redaction import names_a_secret, redact

# A local server may want no key, but the SDKs insist on sending one.
_NO_KEY = "api-key-not-set"


@dataclass(frozen=True)
class Maker:
    """`prefix` starts the names of its variables, and `domain` holds its own service."""

    prefix: str
    usual_url: str
    domain: str
    sdk: str

    def owns(self, url: str) -> bool:
        parts = urlsplit(url)
        return parts.scheme == "https" and f".{parts.hostname}".endswith(f".{self.domain}")


OPENAI = Maker("OPENAI", "https://api.openai.com/v1", "api.openai.com", "openai")
ANTHROPIC = Maker("ANTHROPIC", "https://api.anthropic.com", "api.anthropic.com", "anthropic")
OLLAMA = Maker("OLLAMA", "http://localhost:11434", "ollama.com", "openai")


class Endpoint:
    """A key from the environment goes only to its maker, or to the address that is set there."""

    def __init__(self, maker: Maker, base_url: str | None, api_key: str | None, owner: str) -> None:
        self._maker, self._owner = maker, owner
        self._key_variable = f"{maker.prefix}_API_KEY"
        self._url_variable = f"{maker.prefix}_BASE_URL"
        configured = os.environ.get(self._url_variable, "").strip() or maker.usual_url
        self.url = (base_url or "").strip() or configured
        _check_url(self.url, "base_url" if base_url else self._url_variable)
        self._is_trusted = maker.owns(self.url) or _place(self.url) == _place(configured)
        self._source = "api_key" if api_key else self._key_variable
        ambient = os.environ.get(self._key_variable, "") if self._is_trusted else ""
        self.key = _checked_key(api_key or ambient, self._source) or _NO_KEY
        if self.key == _NO_KEY and maker.owns(self.url):
            raise ValueError(
                f"{owner} needs an API key. Set {self._key_variable}, or pass api_key."
            )

    def advice_on_key(self) -> str:
        if self.key != _NO_KEY:
            return f"{self._owner} sent the key from {self._source}, and was refused."
        if self._is_trusted:
            return f"{self._owner} has no key to send. Set {self._key_variable}, or pass api_key."
        return (
            f"{self._owner} has no key for this server. Pass api_key. {self._key_variable} goes "
            f"only to its maker, and to the address in {self._url_variable}."
        )

    def header_overrides(self) -> dict[str, Any]:
        """Undo the secret headers that the SDK takes from the environment, for another server."""
        sdk = self._maker.sdk
        if self._is_trusted and sdk.upper() == self._maker.prefix:
            return {}
        lines = os.environ.get(f"{sdk.upper()}_CUSTOM_HEADERS", "").splitlines()
        names = filter(names_a_secret, (line.partition(":")[0].strip() for line in lines))
        ours = (
            {"authorization": f"Bearer {self.key}"} if sdk == "openai" else {"x-api-key": self.key}
        )
        return {name: ours.get(name.lower(), import_module(sdk).omit) for name in names}


def without_version(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def _place(url: str) -> tuple[str, str, str]:
    """The path counts, since a gateway may serve many owners on one host."""
    parts = urlsplit(url)
    return parts.scheme, parts.netloc.lower(), without_version(parts.path)


def _checked_key(key: str, source: str) -> str:
    key = key.strip()
    # The HTTP library would refuse such a header with an error that quotes it.
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"{source} holds a line break or a non-ASCII character. Copy it again.")
    return key


def _check_url(url: str, source: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(f"{source} is {redact(url)!r}. Give a URL with http:// or https:// first.")

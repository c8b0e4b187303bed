"""Serves the console's files. They hold no secret, so they need no login."""

import re
from base64 import b64encode
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

_STATIC = Path(__file__).with_name("static")
_PAGE = "index.html"
# The machine's own table may be wrong about these, and a browser runs no module of another type.
_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_IMPORT_MAP = re.compile(r'<script type="importmap">(.*?)</script>', re.DOTALL)


@dataclass(frozen=True)
class _File:
    body: bytes
    media_type: str
    etag: str


@cache
def _files() -> dict[str, _File]:
    """A request only picks one of these by its name, so no path of a caller's reaches the disk."""
    found = {}
    for path in _STATIC.rglob("*"):
        if media_type := _TYPES.get(path.suffix):
            body = path.read_bytes()
            name = path.relative_to(_STATIC).as_posix()
            found[name] = _File(body, media_type, f'"{sha256(body).hexdigest()[:32]}"')
    return found


@cache
def _headers() -> dict[str, str]:
    # Read as text, its line ends are those that a browser hashes.
    [import_map] = _IMPORT_MAP.findall((_STATIC / _PAGE).read_text(encoding="utf-8"))
    digest = b64encode(sha256(import_map.encode()).digest()).decode()
    policy = [
        "default-src 'none'",
        f"script-src 'self' 'sha256-{digest}'",
        "style-src 'self'",
        "font-src 'self'",
        "img-src 'self' blob:",
        "connect-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        # The browser itself then refuses to read any string as markup.
        "require-trusted-types-for 'script'",
        "trusted-types 'none'",
    ]
    return {
        "content-security-policy": "; ".join(policy),
        "cross-origin-opener-policy": "same-origin",
        "referrer-policy": "same-origin",
        "x-content-type-options": "nosniff",
        "cache-control": "no-cache",
    }


async def _serve(request: Request) -> Response:
    file = _files().get(request.path_params.get("file", _PAGE))
    if file is None:
        return PlainTextResponse("The console has no such file.", 404, _headers())
    headers = _headers() | {"etag": file.etag}
    if file.etag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    return Response(file.body, headers=headers, media_type=file.media_type)


routes = [Route("/", _serve), Route("/console/{file:path}", _serve)]

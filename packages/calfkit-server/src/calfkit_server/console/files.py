"""Serves the console's files. They hold no secret, so they need no login."""

import re
from base64 import b64encode
from functools import cache
from hashlib import sha256
from pathlib import Path, PurePosixPath

from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

_STATIC = Path(__file__).with_name("static")
# The machine's own table may be wrong about these, and a browser runs no module of another type.
_TYPES = {
    ".css": "text/css",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_IMPORT_MAP = re.compile(r'<script type="importmap">(.*?)</script>', re.DOTALL)
_POLICY = [
    "default-src 'none'",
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


@cache
def _files() -> dict[str, bytes]:
    """A request only picks one of these by its name, so no path of a caller's reaches the disk."""
    paths = (path for path in sorted(_STATIC.rglob("*")) if path.suffix in _TYPES)
    return {path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in paths}


@cache
def _edition() -> str:
    """Part of each file's URL. It changes with any file, so a browser may keep them for good."""
    return sha256(b"".join(_files().values())).hexdigest()[:16]


@cache
def _page() -> tuple[str, dict[str, str]]:
    # Told of every module at once, a browser need not find them one import after another.
    modules = (name for name in _files() if name.endswith("js"))
    preloads = "".join(f'<link rel="modulepreload" href="console/{name}">' for name in modules)
    page = (_STATIC / "index.html").read_text(encoding="utf-8")
    page = page.replace("</head>", f"{preloads}</head>")
    page = page.replace("console/", f"console/{_edition()}/")
    [import_map] = _IMPORT_MAP.findall(page)
    digest = b64encode(sha256(import_map.encode()).digest()).decode()
    return page, {
        "content-security-policy": "; ".join([*_POLICY, f"script-src 'self' 'sha256-{digest}'"]),
        "cross-origin-opener-policy": "same-origin",
        "referrer-policy": "same-origin",
    }


async def _serve_page(request: Request) -> Response:
    page, headers = _page()
    return HTMLResponse(page, headers=headers)


async def _serve_file(request: Request) -> Response:
    edition, name = request.path_params["edition"], request.path_params["file"]
    if name not in _files():
        return PlainTextResponse("The console has no such file.", 404)
    # During an upgrade, the page may have come from a replica of another release.
    keeping = "max-age=31536000, immutable" if edition == _edition() else "no-store"
    media_type = _TYPES[PurePosixPath(name).suffix]
    return Response(_files()[name], headers={"cache-control": keeping}, media_type=media_type)


routes = [Route("/", _serve_page), Route("/console/{edition}/{file:path}", _serve_file)]

"""Puts the server together."""

from collections.abc import Collection

from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from starlette.middleware.cors import CORSMiddleware

from calfkit_client.client import Client
from calfkit_core.version import __version__
from calfkit_server import console
from calfkit_server.api import agents, approvals, completions, conversations, runs
from calfkit_server.operating import routes as operating
from calfkit_server.protocols.a2a import routes as a2a
from calfkit_server.protocols.agui import routes as agui
from calfkit_server.protocols.mcp import routes as mcp
from calfkit_server.protocols.openai import routes as openai
from calfkit_server.service.hub import Hubs
from calfkit_server.web.guard import Authenticate, Guard
from calfkit_server.web.replies import REFUSALS, answer_in_our_form
from calfkit_server.web.sites import Sites


def create_app(
    client: Client,
    *,
    authenticate: Authenticate,
    allowed_hosts: Collection[str] = (),
    allowed_origins: Collection[str] = (),
) -> FastAPI:
    """Make an ASGI app that serves a client's mesh. It can be mounted in another app.

    What it opens on the broker is closed with the client.

    Args:
        authenticate: Takes a Starlette request, and gives its `Caller`. `None` is a 401.
        allowed_hosts: The names that the server goes by, beside loopback and its own address.
        allowed_origins: Other sites whose pages may call it, as in `https://shop.example.com`.
    """
    if not callable(authenticate):
        raise TypeError("authenticate is an async function that gives a Caller or None.")
    sites = Sites(allowed_hosts, allowed_origins)
    app = FastAPI(title="Calfkit", version=__version__, docs_url=None, redoc_url=None)
    _add_routes(app)
    app.router.routes += console.routes
    answer_in_our_form(app)
    app.add_middleware(Guard, Hubs(client), sites, authenticate)
    if sites.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=sites.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
            expose_headers=["Retry-After", "Mcp-Session-Id", "X-Request-Id", "X-Should-Retry"],
        )
    return app


def _add_routes(app: FastAPI) -> None:
    login = [Depends(HTTPBearer(auto_error=False))]  # It only describes what the guard checks.
    app.include_router(a2a.router)
    app.include_router(agui.router)
    app.include_router(openai.router, dependencies=login)
    app.include_router(mcp.router)
    # A run's id may have slashes, so the route that takes all the rest of a path goes last.
    for part in agents, approvals, completions, conversations, operating, runs:
        app.include_router(part.router, prefix="/api", responses=REFUSALS, dependencies=login)

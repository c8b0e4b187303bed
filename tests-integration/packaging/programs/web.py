"""Serves a mesh over HTTP, with no worker installed."""

import socket

import uvicorn

from calfkit import Client
from calfkit.server import Caller, create_app


async def authenticate(request: object) -> Caller:
    return Caller("olga", operator=True)


app = create_app(Client.connect(), authenticate=authenticate)
with socket.create_server(("127.0.0.1", 0)) as listener:
    print(f"Console: http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    uvicorn.Server(uvicorn.Config(app)).run([listener])

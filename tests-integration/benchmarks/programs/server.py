"""The server, with one login. Its argument is a JSON object."""

import asyncio
import json
import sys

import uvicorn

from calfkit import Client
from calfkit.server import Caller, create_app


async def authenticate(request):
    return Caller("bench", operator=request.headers.get("authorization") == "Bearer operator")


async def main(address, namespace, port):
    async with Client.connect(address, namespace=namespace) as client:
        app = create_app(client, authenticate=authenticate)
        # Restate brings another HTTP parser, which uvicorn would prefer to the server's own.
        options = {"http": "httptools", "access_log": False, "timeout_keep_alive": 120}
        config = uvicorn.Config(app, "127.0.0.1", port, **options)
        await uvicorn.Server(config).serve()


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))

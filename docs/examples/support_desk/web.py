"""The desk's HTTP server and console. Serve `app`."""

import os
import secrets

from starlette.requests import Request

from calfkit import Client
from calfkit.server import Caller, create_app

CALLERS = [
    Caller("ada", deps={"customer": "ada"}, agents=["desk"]),
    Caller("bo", deps={"customer": "bo"}, agents=["desk"]),
    Caller("sam", operator=True),
]


def token_of(caller: Caller) -> str:
    """Read it from a variable such as ADA, or else make one up and show it."""
    variable = caller.id.upper()
    if not (token := os.environ.get(variable)):
        token = secrets.token_hex(16)
        print(f"export {variable}={token}", flush=True)
    return token


LOGINS = {f"Bearer {token_of(caller)}".encode(): caller for caller in CALLERS}


async def authenticate(request: Request) -> Caller | None:
    """A shop would check its own session cookie or identity provider here."""
    given = request.headers.get("authorization", "").encode()
    for login, caller in LOGINS.items():
        if secrets.compare_digest(login, given):
            return caller
    return None


app = create_app(Client.connect(), authenticate=authenticate)

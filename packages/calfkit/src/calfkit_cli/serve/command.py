"""Checks what `ck serve` was given, and serves."""

import asyncio
import inspect
import logging
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calfkit_cli.output.problems import UsageProblem, explain
from calfkit_cli.output.terminal import LOG_LAYOUT, log_to_stderr, note, say
from calfkit_cli.serve.listening import (
    Address,
    link_to,
    listen,
    require_server,
)
from calfkit_cli.serve.tokens import VARIABLE, given_token, new_token
from calfkit_cli.settings.connection import connect, location_of
from calfkit_cli.settings.destination import Destination
from calfkit_cli.settings.targets import load
from calfkit_client.client import Client, connection_of
from calfkit_core.exceptions import CalfkitError

logger = logging.getLogger("calfkit.ck")


@dataclass(frozen=True)
class Sites:
    hosts: Sequence[str]
    origins: Sequence[str]


def serve_mesh(bind: str, sites: Sites, destination: Destination, app_dir: Path) -> None:
    require_server()
    address, given = Address.parse(bind), given_token()
    if not (address.is_loopback or sites.hosts):
        raise UsageProblem(
            f"Other machines can reach {address}. Give each name or address that they use for this "
            "one with --allow-host."
        )
    from calfkit_cli.serve.hosting import host, operators_app

    client, token = connect(destination, app_dir=app_dir), given or new_token()
    app = operators_app(client, token, sites.hosts, sites.origins)

    def announce() -> None:
        note(f"Serving the mesh on {location_of(client)}. Stop with Ctrl-C.")
        if not address.is_loopback:
            note("It speaks plain HTTP, so put a proxy with TLS in front of it.")
        if given:
            note(f"The token is that of {VARIABLE}.")
        say(f"Console: {link_to(listener, None if given else token)}")

    async def run(listener: socket.socket) -> None:
        async with client:
            check = asyncio.create_task(_warn_if_unreachable(client))
            try:
                await host(app, listener, announce)
            finally:
                check.cancel()

    set_up_logging()
    with listen(address) as listener:
        asyncio.run(run(listener))


def serve_app(bind: str, target: str, sites: Sites, mesh: str | None, app_dir: Path) -> None:
    if sites.hosts or sites.origins or mesh is not None:
        raise UsageProblem(
            "With --app, your code gives create_app its client, allowed_hosts and "
            "allowed_origins. Leave out --host, --allow-host and --allow-origin."
        )
    require_server()
    address = Address.parse(bind)
    from starlette.applications import Starlette

    from calfkit_cli.serve.hosting import host

    app: Any = load(target, app_dir, Starlette)
    if not _is_asgi(app):
        raise UsageProblem(
            f"{target} is a {type(app).__name__}, not an ASGI app. Name what create_app returns."
        )
    set_up_logging()
    with listen(address) as listener:
        asyncio.run(host(app, listener, lambda: say(f"Serving {target} at {link_to(listener)}")))


def set_up_logging() -> None:
    if not logging.root.handlers:  # The application may have set logging up as it was imported.
        log_to_stderr(LOG_LAYOUT)
        logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


def _is_asgi(app: Any) -> bool:
    try:
        inspect.signature(app).bind("scope", "receive", "send")
    except (TypeError, ValueError):
        return False
    return not isinstance(app, type)


async def _warn_if_unreachable(client: Client) -> None:
    try:
        await connection_of(client).transport.start()
    except CalfkitError as error:
        logger.warning("%s Until then, requests get a 503.", explain(error))

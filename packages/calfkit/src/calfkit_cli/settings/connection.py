"""The broker that a command talks to, and how."""

import asyncio
import logging
import os
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from calfkit_cli.output.problems import UsageProblem, checking_input, describe_user_error
from calfkit_cli.output.terminal import log_to_stderr
from calfkit_cli.settings.targets import load
from calfkit_client.broker.urls import parse_servers
from calfkit_client.client import connection_of

if TYPE_CHECKING:
    from calfkit_client.broker.kafka.transport import KafkaTransport
    from calfkit_client.client import Client

INBOX = "calf.ck.inbox"
"""Where the runs of `ck call` and `ck chat` report. It outlives them, so they can be traced."""

_VARIABLE = "CALFKIT_CLIENT"
_ResultT = TypeVar("_ResultT")


def connect(
    host: str | None,
    *,
    inbox: str | None = None,
    app_dir: Path = Path(),
    idempotent: bool = False,
) -> "Client":
    """Make a client with the settings of the one that `CALFKIT_CLIENT` names, if it names one."""
    from calfkit_client.broker.kafka.transport import KafkaTransport
    from calfkit_client.client import Client

    with checking_input():
        model = _users_client(app_dir) or Client.connect(host)
        options = kafka_of(model).options
        if host is not None:
            options = replace(options, servers=parse_servers(host))
        if idempotent:
            options = replace(options, shared={**options.shared, "enable_idempotence": True})
        settings = connection_of(model).settings
        return Client(
            KafkaTransport(options),
            namespace=settings.namespace.name or "",
            inbox_topic=inbox,
            deps_factory=settings.deps_factory,
            provisioning=settings.provisioning,
        )


def on_mesh(
    host: str | None, work: Callable[["Client"], Awaitable[_ResultT]], app_dir: Path = Path()
) -> _ResultT:
    """Connect, do one piece of work, and disconnect."""

    async def connected(client: "Client") -> _ResultT:
        async with client:
            return await work(client)

    log_briefly()
    return asyncio.run(connected(connect(host, app_dir=app_dir)))


def servers_of(host: str | None, app_dir: Path = Path()) -> tuple[str, ...]:
    """Return the addresses that `connect` would use."""
    if host is None and os.environ.get(_VARIABLE, "").strip():
        return kafka_of(connect(None, app_dir=app_dir)).options.servers
    with checking_input():
        return parse_servers(host)


def address_of(client: "Client") -> str:
    return ",".join(kafka_of(client).options.servers)


def kafka_of(client: "Client") -> "KafkaTransport":
    from calfkit_client.broker.kafka.transport import KafkaTransport

    transport = connection_of(client).broker
    if not isinstance(transport, KafkaTransport):
        raise UsageProblem(f"{_VARIABLE} must name a client made with Client.connect().")
    return transport


def command_line(host: str | None, *words: str) -> str:
    """Spell a command that can be pasted, and that reaches the same broker."""
    return shlex.join(["ck", *words, *(["--host", host] if host else [])])


def log_briefly() -> None:
    """Leave out aiokafka's own account of failures, which come back as errors with advice."""
    log_to_stderr("ck: %(message)s")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


def _users_client(app_dir: Path) -> "Client | None":
    from calfkit_client.client import Client

    if not (target := os.environ.get(_VARIABLE, "").strip()):
        return None
    try:
        found = load(target, app_dir, Client)
        found = found() if callable(found) else found
    except UsageProblem as problem:
        raise UsageProblem(f"{_VARIABLE}: {problem}") from problem
    except Exception as error:
        raise UsageProblem(f"{_VARIABLE}: {describe_user_error(error)}") from error
    if not isinstance(found, Client):
        raise UsageProblem(
            f"{_VARIABLE} gives an object of type {type(found).__name__}. Name a Client, or a "
            "function that returns one."
        )
    return found

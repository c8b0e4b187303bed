"""The broker that a command talks to, and how."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from calfkit_cli.output.problems import UsageProblem, checking_input, describe_user_error
from calfkit_cli.output.terminal import log_to_stderr
from calfkit_cli.settings.destination import Destination
from calfkit_cli.settings.targets import load
from calfkit_client.broker.provisioning import ProvisioningConfig
from calfkit_client.broker.urls import parse_servers
from calfkit_client.client import Client, connection_of
from calfkit_core.formats.namespace import Namespace

if TYPE_CHECKING:
    from calfkit_client.broker.kafka.transport import KafkaTransport

INBOX = "calf.ck.inbox"
"""Where the runs of `ck call` and `ck chat` report. It outlives them, so they can be traced."""

_VARIABLE = "CALFKIT_CLIENT"
_ResultT = TypeVar("_ResultT")


def connect(
    destination: Destination,
    *,
    inbox: str | None = None,
    app_dir: Path = Path(),
    idempotent: bool = False,
    provision: bool = False,
) -> Client:
    """Make a client with the settings of the one that `CALFKIT_CLIENT` names, if it names one."""
    from calfkit_client.broker.kafka.transport import KafkaTransport

    host, namespace = destination.host, destination.namespace
    with checking_input():
        model = _users_client(app_dir) or Client.connect(host)
        options, settings = kafka_of(model).options, connection_of(model).settings
        if host is not None:
            options = replace(options, servers=parse_servers(host))
        if idempotent:
            options = replace(options, shared={**options.shared, "enable_idempotence": True})
        provisioning = settings.provisioning
        if provision:
            provisioning = replace(provisioning or ProvisioningConfig(), enabled=True)
        return Client(
            KafkaTransport(options),
            namespace=(settings.namespace.name or "") if namespace is None else namespace,
            inbox_topic=inbox,
            deps_factory=settings.deps_factory,
            provisioning=provisioning,
        )


def on_mesh(
    destination: Destination,
    work: Callable[[Client], Awaitable[_ResultT]],
    app_dir: Path = Path(),
) -> _ResultT:
    """Connect, do one piece of work, and disconnect."""

    async def connected(client: Client) -> _ResultT:
        async with client:
            return await work(client)

    log_briefly()
    return asyncio.run(connected(connect(destination, app_dir=app_dir)))


class Location(NamedTuple):
    servers: tuple[str, ...]
    namespace: str | None

    def __str__(self) -> str:
        inside = f" in the namespace {self.namespace}" if self.namespace else ""
        return ",".join(self.servers) + inside


def locate(destination: Destination, app_dir: Path) -> Location:
    """Return where `connect` would go. It loads no Kafka library unless it must."""
    if os.environ.get(_VARIABLE, "").strip() and None in astuple(destination):
        return location_of(connect(destination, app_dir=app_dir))
    with checking_input():
        return Location(
            parse_servers(destination.host), Namespace.parse(destination.namespace).name
        )


def location_of(client: Client) -> Location:
    return Location(kafka_of(client).options.servers, connection_of(client).namespace.name)


def kafka_of(client: Client) -> "KafkaTransport":
    from calfkit_client.broker.kafka.transport import KafkaTransport

    transport = connection_of(client).broker
    if not isinstance(transport, KafkaTransport):
        raise UsageProblem(f"{_VARIABLE} must name a client made with Client.connect().")
    return transport


def log_briefly() -> None:
    """Leave out aiokafka's own account of failures, which come back as errors with advice."""
    log_to_stderr("ck: %(message)s")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


def _users_client(app_dir: Path) -> Client | None:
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

"""Serves the shop and its console, with some runs of each kind to look at."""

import asyncio
import json
import logging
import signal
import socket
from contextlib import suppress

from calfkit_cli.demo import shop
from calfkit_cli.dev.broker import start_broker
from calfkit_cli.output.problems import checking_input
from calfkit_cli.output.terminal import say
from calfkit_cli.serve.command import set_up_logging
from calfkit_cli.serve.hosting import host, operators_app
from calfkit_cli.serve.listening import link_to, listen_nearby
from calfkit_cli.serve.tokens import new_token
from calfkit_client.broker.provisioning import ProvisioningConfig
from calfkit_client.client import Client, connection_of
from calfkit_core.events import Allow
from calfkit_core.exceptions import NodeFaultError
from calfkit_core.formats.namespace import Namespace
from calfkit_core.polling import poll
from calfkit_worker.worker import Worker

_ANSWERED = {
    "maria": "Where is order A-1038?",
    "tomasz": "I think that I was charged twice for order A-1017.",
    "aiko": "This is the third late delivery. I want to complain.",
    "omar": "Please pick up order A-1021. It is the wrong size.",
    "lena": "I would like to return order A-1029.",
    "ravi": "Can you send the invoice for order A-1033?",
    "chloe": "Hello, what can you do?",
}
_REFUNDS = {
    "ines": "The lamp in order A-1040 flickers. Please refund it.",
    "ben": "My kettle, order A-1042, arrived broken. Please refund it.",
    "noor": "Order A-1047 never came, and I want my money back.",
}
_TICKETS = [
    {"text": "Do you ship to Iceland?"},
    {"text": "I cannot pay: the checkout is down."},
    {"subject": "A ticket with no text"},
]


def demo_console() -> None:
    with checking_input():
        Namespace.parse(None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    say(("Calfkit demo: a small shop, and its console.", "bold"))
    say("The models are scripted, so no key or network is needed. The rest is real.\n")
    set_up_logging()
    logging.getLogger("calfkit").setLevel(logging.CRITICAL)  # Its failures are all on purpose.
    logging.getLogger("calfkit.server").setLevel(logging.WARNING)
    with start_broker() as broker, listen_nearby() as listener:
        say(f"A broker is at {broker.address}, in process {broker.process.pid}. Starting runs...")
        asyncio.run(_serve(broker.address, listener))
    say(("\nThe broker and the shop are stopped. To run your own agent: ck dev run --help", "dim"))


async def _serve(address: str, listener: socket.socket) -> None:
    token = new_token()

    def announce() -> None:
        say("\nConsole: ", (link_to(listener, token), "bold"), "\n")
        say("Approve a refund, resume a failed pickup, replay a dead letter, or chat with desk.")
        say(("Stop with Ctrl-C.", "dim"))

    provisioning = ProvisioningConfig(enabled=True, num_partitions=1)
    async with (
        Client.connect(address, provisioning=provisioning) as client,
        Worker(client, shop.nodes()),
    ):
        await _make_history(client)
        await host(operators_app(client, token), listener, announce)


async def _make_history(client: Client) -> None:
    desk = client.agent("desk")

    async def ask(customer: str, prompt: str) -> None:
        with suppress(NodeFaultError):
            await desk.conversation(customer).execute(prompt)

    async def refunds() -> None:
        first, *_ = [await desk.conversation(who).start(text) for who, text in _REFUNDS.items()]
        asked = await poll(client.approvals.list, lambda all: len(all) == len(_REFUNDS), every=0.1)
        [approval] = (each for each in asked if each.correlation_id == first.correlation_id)
        await client.approvals.resolve(approval.id, Allow(), by="sam")
        await first.result()

    await client.agent(shop.NOT_SERVED).send("How many kettles are left?")
    await desk.send("Where is order A-1038 now?", delay=4 * 3600)
    for ticket in _TICKETS:
        await connection_of(client).transport.send(shop.TICKETS, None, json.dumps(ticket).encode())
    await asyncio.gather(refunds(), *(ask(*each) for each in _ANSWERED.items()))

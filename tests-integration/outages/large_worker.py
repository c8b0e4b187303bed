"""Serves an agent that is shown a photo, and answers with the 60 MB that its tool exports."""

import asyncio
import os
import random
import signal
import sys

from calfkit import Client, ProvisioningConfig, StatelessAgent, Worker, agent_tool
from calfkit.models import FilePart
from calfkit_client.broker.kafka.transport import KafkaTransport
from harness.provider import model_client

STOCK_LIMIT = 1_048_588


def connect(address):
    stock = ProvisioningConfig(topic_configs={"max.message.bytes": str(STOCK_LIMIT)})
    return Client.connect(address, provisioning=stock, session_timeout_ms=10_000)


def export_of(seed):
    return random.Random(seed).randbytes(1_000_003) * 60  # No two pieces of it are the same.


@agent_tool
def export(seed: int) -> FilePart:
    return FilePart("application/zip", data=export_of(seed))


def answer_with_the_export(ctx, output):
    return ctx.callee_results[0].parts if ctx.callee_results else None


def die_between_two_pieces(topics):
    send = KafkaTransport.send

    async def send_or_die(transport, topic, key, *args, **options):
        if topics in topic and key.startswith(b"calf.piece") and key.endswith(b".50"):
            os.kill(os.getpid(), signal.SIGKILL)
        return await send(transport, topic, key, *args, **options)

    KafkaTransport.send = send_or_die


async def main(address, provider, fatal_topics=None):
    if fatal_topics:
        die_between_two_pieces(fatal_topics)
    model = model_client("chat", provider)
    desk = StatelessAgent(
        "desk", model_client=model, tools=[export], after_node=answer_with_the_export
    )
    async with connect(address) as client, Worker(client, [desk, export], max_workers=32):
        print("ready")
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

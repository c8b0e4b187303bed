"""Servers on a real broker, when one is killed and when the broker is away."""

import asyncio
from contextlib import AsyncExitStack

import httpx2
import pytest

from calfkit import Client, Worker
from harness.names import free_port, unique
from harness.served import Server, Shop
from harness.waiting import eventually

SERVE = """
    import sys
    import uvicorn
    from calfkit import Client
    from calfkit.server import Caller, create_app

    async def authenticate(request):
        return Caller("ada")

    client = Client.connect(sys.argv[1], namespace=sys.argv[2])
    uvicorn.run(create_app(client, authenticate=authenticate), port=int(sys.argv[3]))
"""


@pytest.fixture
async def serve():
    async with AsyncExitStack() as stack:

        async def serve(address, namespace):
            shop, client = Shop(), Client.connect(address, namespace=namespace)
            await stack.enter_async_context(client)
            await stack.enter_async_context(Worker(client, shop.nodes))
            stack.callback(shop.release.set)
            return shop, await stack.enter_async_context(Server(client))

        yield serve


async def test_a_stream_goes_on_at_another_replica_after_a_kill(broker, processes, serve):
    namespace, port = unique("web"), free_port()
    (shop, replica), process = await asyncio.gather(
        serve(broker.address, namespace),
        processes.start(SERVE, broker.address, namespace, port, ready="Uvicorn running"),
    )
    async with Server.at(f"http://127.0.0.1:{port}") as doomed:
        await doomed.start("ada", "hold it", id="r1")
        seen = []
        with pytest.raises(httpx2.TransportError):
            async for event in doomed.events("ada", "r1"):
                seen.append(event)
                if event["type"] == "tool_call":
                    process.kill()

    shop.release.set()
    await replica.run_when("ada", "r1", "completed")
    seen += [event async for event in replica.events("ada", "r1", seen[-1]["id"])]
    assert seen == [event async for event in replica.events("ada", "r1")]
    assert "".join(event.get("text") for event in seen[:-1] if "text" in event) == (
        "One moment.\n\nIt is done."
    )
    assert (await replica.start("ada", "hold it", id="r1"))["output"] == "It is done."
    assert len(shop.calls) == 1


@pytest.mark.slow
async def test_an_outage_is_a_503_and_the_server_recovers(private_broker, serve):
    shop, served = await serve(private_broker.address, "")
    run = await served.start("ada", "refund it")
    approval = await served.approval()
    events = served.events("ada", run["id"])
    await anext(events)

    def ask_everything():
        start = "/api/agents/desk/runs"
        return asyncio.gather(
            served["ada"].post(start, json={"prompt": "track it"}),
            served["ada"].post(start, json={"prompt": "Hello.", "id": "r1", "wait": True}),
            served["ada"].get(f"/api/runs/{run['id']}"),
            served["ada"].get("/api/agents"),
            served["ada"].get("/api/runs"),
            served["olga"].get("/api/approvals"),
        )

    for leave, come_back in (
        (private_broker.pause, private_broker.resume),
        (private_broker.kill, private_broker.start),
    )[: 2 if private_broker.name == "kafka" else 1]:  # Tansu keeps nothing through a kill.
        leave()
        replies = await ask_everything()
        assert [reply.status_code for reply in replies] == [503] * 6
        assert private_broker.address not in "".join(reply.text for reply in replies)
        if coming := come_back():
            await coming

        async def is_back():
            return (await served["ada"].get("/api/agents/desk")).status_code == 200

        await eventually(is_back, 120)

    await served["olga"].post(f"/api/approvals/{approval['id']}", json={"decision": "allow"})
    assert [event async for event in events][-1]["output"] == "It is done."
    assert (await served.start("ada", "Hello.", id="r1", wait=True))["status"] == "completed"
    assert shop.calls == [("refund", 80)]

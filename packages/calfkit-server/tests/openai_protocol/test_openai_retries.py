"""The SDK retries by itself, with no key. Whatever it does, a request runs once."""

import asyncio

import httpx2
import openai
import pytest

from calfkit import FaultTypes
from calfkit.exceptions import MeshUnavailableError
from calfkit.testing import MemoryMesh
from calfkit_server import limits
from calfkit_worker.testing.transport import MemoryTransport
from harness import eventually
from harness.served import Balancer, Server


async def ask(client, prompt, **fields):
    messages = [{"role": "user", "content": prompt}]
    return await client.chat.completions.create(model="desk", messages=messages, **fields)


def as_retry(**headers):
    return {"extra_headers": {"x-stainless-retry-count": "1", **headers}}


async def test_the_same_request_twice_is_two_runs(served, replica, shop, sdk):
    client = sdk(Balancer(served, replica))
    completions = await asyncio.gather(*(ask(client, "track it") for _ in range(3)))
    completions.append(await ask(client, "track it"))
    assert len({completion.id for completion in completions}) == len(shop.calls) == 4


async def test_a_failed_run_is_an_error_that_is_not_retried(served, shop, sdk):
    balancer = Balancer(served)
    with pytest.raises(openai.APIStatusError) as error:
        await ask(sdk(balancer), "collect it")
    assert (error.value.status_code, error.value.code) == (424, FaultTypes.EXCEPTION)
    await served.run_when("ada", error.value.request_id, "failed")
    with pytest.raises(openai.APIError, match="The run failed") as streamed:
        [chunk async for chunk in await ask(sdk(balancer), "collect it", stream=True)]
    assert len(balancer.requests) == len(shop.calls) == 2
    assert "secret" not in f"{error.value.body} {streamed.value.body}"


async def test_a_retry_after_a_timeout_joins_the_run_at_another_server(served, replica, shop, sdk):
    balancer = Balancer(served, replica)
    asking = asyncio.create_task(ask(sdk(balancer, timeout=0.5, max_retries=50), "refund it"))
    approval = await served.approval()
    await eventually(lambda: len(balancer.requests) > 1)
    await served["olga"].post(f"/api/approvals/{approval['id']}", json={"decision": "allow"})
    assert (await asking).choices[0].message.content == "It is done."
    assert shop.calls == [("refund", 80)] and len(shop.model.requests) == 2


async def test_a_retry_after_its_server_died_joins_the_run(served, replica, shop, sdk):
    asking = asyncio.create_task(ask(sdk(Balancer(served, replica)), "hold it"))
    await eventually(lambda: shop.calls)
    await served.stop()
    shop.release.set()
    assert (await asking).choices[0].message.content == "It is done."
    assert len(shop.calls) == 1


async def test_a_retry_whose_first_attempt_never_arrived_runs(served, replica, shop, sdk):
    await ask(sdk(replica, "bob"), "track it")

    class Unreachable(Balancer):
        async def handle_async_request(self, request):
            if request.headers["x-stainless-retry-count"] == "0":
                raise httpx2.ConnectError("Refused.")
            return await super().handle_async_request(request)

    await ask(sdk(Unreachable(replica)), "track it")
    assert [deps["customer"][-3:] for _, deps in shop.calls] == ["bob", "ada"]


@pytest.mark.parametrize("arrives", [True, False])
async def test_a_start_that_may_have_reached_the_broker_runs_once(
    served, replica, shop, sdk, monkeypatch, arrives
):
    send = MemoryTransport.send

    async def send_and_fail(self, topic, *args, **options):
        if topic != "agent.desk.private.input":
            return await send(self, topic, *args, **options)
        monkeypatch.undo()
        if arrives:
            await send(self, topic, *args, **options)
        raise MeshUnavailableError("No acknowledgement came.")

    monkeypatch.setattr(MemoryTransport, "send", send_and_fail)
    balancer = Balancer(served, replica)
    assert (await ask(sdk(balancer), "track it")).choices[0].message.content == "It is done."
    assert (len(balancer.requests), len(shop.calls)) == (2, 1)


async def test_a_retry_joins_no_run_that_ended_before_its_first_attempt_began(shop, sdk):
    mesh = MemoryMesh(*shop.nodes)
    async with mesh as client, Server(client) as server:
        ada = sdk(server)
        first = await ask(ada, "track it")
        await server.run_when("ada", first.id, "completed")
        assert (await ask(ada, "track it", **as_retry())).id == first.id

        waiting = await ask(ada, "refund it", stream=True)
        run = (await anext(waiting)).id
        await server.approval()
        await waiting.close()
        await mesh.advance(700)
        assert (await ask(ada, "track it", **as_retry())).id != first.id
        async with await ask(ada, "refund it", stream=True, **as_retry()) as again:
            assert (await anext(again)).id == run


async def test_a_key_names_the_run(served, replica, shop, sdk):
    balancer, key = Balancer(served, replica), {"extra_headers": {"Idempotency-Key": "order-1"}}
    client = sdk(balancer)
    assert (await ask(client, "track it", **key)).id == "order-1"
    chunks = [chunk async for chunk in await ask(client, "track it", stream=True, **key)]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "It is done."
    with pytest.raises(openai.ConflictError):
        await ask(client, "track another", **key)
    assert (len(balancer.requests), len(shop.calls)) == (3, 1)


async def test_a_request_that_was_turned_away_is_retried_only_with_a_key(served, sdk, monkeypatch):
    await ask(sdk(served), "track it")
    monkeypatch.setattr(limits, "MAX_STREAMS_PER_CALLER", 0)
    with pytest.raises(openai.RateLimitError) as error:
        await ask(sdk(served), "track it")
    assert error.value.response.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(openai.RateLimitError) as error:
        await ask(sdk(served, max_retries=0), "track it", extra_headers={"Idempotency-Key": "k"})
    assert "x-should-retry" not in error.value.response.headers


async def test_a_dropped_stream_cancels_nothing(served, shop, sdk):
    async with await ask(sdk(served), "hold it", stream=True) as stream:
        run = (await anext(stream)).id
        await eventually(lambda: shop.calls)
    shop.release.set()
    assert (await served.run_when("ada", run, "completed"))["output"] == "It is done."

"""The SDK retries by itself, with no key. Whatever it does, a request runs once."""

import asyncio

import httpx2
import openai
import pytest

from calfkit import FaultTypes
from calfkit.exceptions import MeshUnavailableError
from calfkit.testing import MemoryMesh
from calfkit_client.client import connection_of
from calfkit_core.formats.topics import SERVER_RECEIPTS
from calfkit_server import limits
from calfkit_server.protocols.openai.retries import Attempt
from calfkit_server.service.receipts import Receipts
from calfkit_worker.testing.transport import MemoryTransport
from harness import eventually
from harness.served import Balancer, Server


async def ask(client, prompt, **fields):
    messages = [{"role": "user", "content": prompt}]
    return await client.chat.completions.create(model="desk", messages=messages, **fields)


def as_retry(**headers):
    return {"extra_headers": {"x-stainless-retry-count": "1", **headers}}


class Unreachable(Balancer):
    async def handle_async_request(self, request):
        if request.headers["x-stainless-retry-count"] == "0":
            raise httpx2.ConnectError("Refused.")
        return await super().handle_async_request(request)


def records_of(server, topic):
    logs = connection_of(server.client).broker.broker.logs
    return [record for (name, _), log in logs.items() if name == topic for record in log.records]


async def noted(server, stage):
    note = f'"stage":"{stage}"'.encode()
    await eventually(lambda: any(note in r.value for r in records_of(server, SERVER_RECEIPTS)))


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
    class HastyAtFirst(Balancer):
        async def handle_async_request(self, request):
            if not self.requests:
                request.extensions["timeout"] |= {"read": 0.5}
            return await super().handle_async_request(request)

    balancer = HastyAtFirst(served, replica)
    asking = asyncio.create_task(ask(sdk(balancer), "refund it"))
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


async def uncertain(asking):
    with pytest.raises(openai.APIStatusError) as error:
        await asking
    assert (error.value.status_code, error.value.code) == (424, "retry_uncertain")
    return error.value.request_id


@pytest.mark.parametrize("stream", [False, True])
async def test_the_retry_of_a_repeat_that_never_arrived_gets_no_earlier_answer(
    served, replica, shop, sdk, stream
):
    first = await ask(sdk(served), "track it", stream=stream)
    [run] = {chunk.id async for chunk in first} if stream else [first.id]
    lossy = Unreachable(replica)
    assert await uncertain(ask(sdk(lossy), "track it", stream=stream)) == run
    assert len(lossy.requests) == 1
    again = await ask(sdk(replica), "track it", extra_headers={"Idempotency-Key": run})
    assert (again.choices[0].message.content, len(shop.calls)) == ("It is done.", 1)


async def test_a_run_that_two_requests_wait_for_answers_only_the_retry(served, replica, shop, sdk):
    first = asyncio.create_task(ask(sdk(served), "hold it"))
    await eventually(lambda: shop.calls)
    retry = asyncio.create_task(ask(sdk(replica), "hold it", **as_retry()))
    await noted(served, "waiting")
    run = await uncertain(ask(sdk(served), "hold it", **as_retry()))
    shop.release.set()
    assert (await retry).id == await uncertain(first) == run
    assert len(shop.calls) == 1


async def test_equal_requests_whose_server_died_get_a_run_each(served, replica, shop, sdk):
    asking = [asyncio.create_task(ask(sdk(Balancer(served, replica)), "hold it")) for _ in range(3)]
    await eventually(lambda: len(shop.calls) == 3)
    await served.stop()
    shop.release.set()
    assert len({each.id for each in await asyncio.gather(*asking)}) == len(shop.calls) == 3


async def test_equal_requests_that_never_arrived_get_a_run_each(served, shop, sdk):
    runs = {(await ask(sdk(served), "track it", **as_retry())).id for _ in range(2)}
    assert len(runs) == len(shop.calls) == 2


async def test_a_retry_joins_no_run_that_was_given_up_or_answered_long_ago(shop, sdk):
    mesh = MemoryMesh(*shop.nodes)
    async with mesh as client, Server(client) as server:
        ada = sdk(server)
        first = await ask(ada, "track it")
        waiting = asyncio.create_task(ask(ada, "refund it"))
        await server.approval()
        waiting.cancel()
        await noted(server, "left")
        await mesh.advance(60)
        await uncertain(ask(ada, "refund it", **as_retry()))
        await mesh.advance(700)
        assert (await ask(ada, "track it", **as_retry())).id != first.id


async def test_a_retry_joins_a_run_that_was_waited_for_all_along(shop, sdk, monkeypatch):
    async def say_nothing(self):
        """As a server that is killed does."""

    monkeypatch.setattr(Attempt, "leave", say_nothing)
    mesh = MemoryMesh(*shop.nodes)
    async with mesh as client, Server(client) as server:
        waiting = asyncio.create_task(ask(sdk(server), "refund it"))
        approval = await server.approval()
        await mesh.advance(700)
        waiting.cancel()
        await server["olga"].post(f"/api/approvals/{approval['id']}", json={"decision": "allow"})
        again = await ask(sdk(server), "refund it", **as_retry())
        assert (again.choices[0].message.content, len(shop.calls)) == ("It is done.", 1)


@pytest.mark.parametrize("stage", [None, "answered"])
async def test_an_attempt_that_outlasts_its_client_leaves_the_run_to_its_retry(
    served, replica, sdk, monkeypatch, stage
):
    write, stalled, is_back = Receipts.write, [], asyncio.Event()

    async def stall(self, run, receipt):
        if receipt.stage == stage and not stalled:
            stalled.append(asyncio.current_task())
            await is_back.wait()
        await write(self, run, receipt)

    monkeypatch.setattr(Receipts, "write", stall)
    first = asyncio.create_task(ask(sdk(served), "track it"))
    await eventually(lambda: stalled)
    first.cancel()
    await asyncio.wait([first])
    await served["ada"].get("/api/me")  # By its answer, the server has seen the other one leave.
    if stage:
        is_back.set()
        await noted(served, "left")
    again = await ask(sdk(replica), "track it", **as_retry())
    is_back.set()
    await asyncio.wait(stalled)
    assert again.choices[0].message.content == "It is done."
    assert len(records_of(served, "agent.desk.private.input")) == 1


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

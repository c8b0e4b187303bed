import base64
import json
from types import SimpleNamespace

import pytest
from pydantic_ai import BinaryContent, CallDeferred, RunContext

from calfkit import (
    FaultTypes,
    Messaging,
    NodeDef,
    NodeFaultError,
    Retry,
    ToolContext,
    Worker,
    agent_tool,
    surface_to_model,
)
from calfkit.exceptions import InvalidTokenError
from calfkit.models import Call
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.client import connection_of
from calfkit_client.tables.token_keys import TokenKeys
from calfkit_core.exceptions import ForbiddenTopicError
from calfkit_core.formats.tokens import Claim, sign
from calfkit_core.formats.wire import SignalMessage
from harness import eventually
from harness.control import (
    Hold,
    consult,
    fault_of,
    neighbour,
    output_of,
    produce,
    records_in,
    tables_empty,
)

HOUR = 3600
DAY = 24 * HOUR
SIGN = tool_call("sign")
RETURNS = "agent.desk.private.return"


@pytest.fixture
def legal(agent):
    """Makes the agent `desk`, and its tool `sign`, whose tokens are kept in `tokens`."""

    def make(calls=SIGN, *, hold=None, desk=None, **options):
        tokens = []

        @agent_tool(**options)
        async def sign(ctx: ToolContext) -> str:
            tokens.append(ctx.completion_token)
            if hold:
                await hold()
            raise CallDeferred

        made = agent(calls, tools=[sign], **desk or {})
        return SimpleNamespace(desk=made, sign=sign, nodes=[made, sign], tokens=tokens)

    return make


async def deferred(client, handle):
    async def has_deferred():
        run = await client.runs.get(handle.correlation_id)
        return run and "outside answer to sign" in run.waiting_for

    await eventually(has_deferred)
    return handle


async def started(client, name="desk", **options):
    return await deferred(client, await client.agent(name).start("Go.", **options))


async def test_the_answer_comes_days_later_while_no_worker_runs(legal):
    it = legal(repeat_safe=False)
    async with (mesh := MemoryMesh()) as client:
        async with Worker(client, it.nodes):
            handle = await started(client)
            await mesh.advance(30 * DAY)
        async with neighbour(client) as webhook:
            await webhook.complete(it.tokens[0] + "\n", "Signed.")
        async with Worker(client, [it.desk]):
            assert await output_of(handle) == "Signed."
    assert len(it.tokens) == 1


@pytest.mark.parametrize(
    ("result", "told"),
    [
        ({"by": "Åsa"}, '{"by":"Åsa"}'),
        (None, "(no output)"),
        (BinaryContent(b"\xff" * 2_000_000, media_type="application/zip"), "application/zip"),
    ],
    ids=["json", "none", "file"],
)
async def test_a_result_is_json_or_a_file(legal, result, told):
    it = legal()
    async with MemoryMesh(*it.nodes) as client:
        handle = await started(client)
        await client.complete(it.tokens[0], result)
        assert told in await output_of(handle)


async def test_each_token_answers_its_own_call_and_only_once(legal):
    it = legal([SIGN, tool_call("sign")])
    async with MemoryMesh(*it.nodes, max_workers=1) as client:
        handle = await started(client)
        await eventually(lambda: len(it.tokens) == 2)
        first, second = it.tokens
        await client.complete(second, "two")
        await client.complete(second, "again")
        await client.complete(second, fault=NodeFaultError("legal.declined"))
        await client.complete(first, "one")
        assert await output_of(handle) == "one | two"
        await client.complete(first, "too late")
        assert await records_in(client, "calf.deadletters") == []


async def test_an_answer_may_come_before_the_tool_has_raised(legal):
    it = legal(hold=(hold := Hold()))
    async with MemoryMesh(*it.nodes) as client:
        handle = await client.agent("desk").start("Go.")
        await hold.reached()
        await client.complete(it.tokens[0], "Signed.")
        assert await output_of(handle) == "Signed."
        hold.release()


async def test_a_tool_that_is_run_again_has_the_same_token(agent):
    tokens = []

    @agent_tool(retry=Retry(first_delay=1))
    def sign(ctx: RunContext) -> str:
        tokens.append(ctx.completion_token)
        raise OSError if len(tokens) == 1 else CallDeferred

    async with (mesh := MemoryMesh(agent(SIGN, tools=[sign]))) as client:
        async with Worker(client, [sign]):
            handle = await client.agent("desk").start("Go.")
            await eventually(lambda: tokens)
        async with neighbour(client) as other, Worker(other, [sign]):
            await mesh.advance(1)
            await deferred(client, handle)
        await client.complete(tokens[0], "Signed.")
        assert await output_of(handle) == "Signed."
    assert tokens == [tokens[0]] * 2


async def test_a_deferred_call_is_not_taken_for_a_lost_one(legal):
    it = legal()
    async with MemoryMesh(*it.nodes) as client:
        handle = await started(client)
        [call] = await records_in(client, "tool.sign.input")
        frame_id = json.loads(call.value)["reply_to"]["frame_id"]
        lost = SignalMessage(
            correlation_id=handle.correlation_id, frame_id=frame_id, at=0, resend=True
        )
        await produce(client, RETURNS, lost.encode(), call.key)
        await produce(client, "tool.sign.input", call.value, call.key)
        await started(client)
        await client.complete(it.tokens[0], "Signed.")
        assert await output_of(handle) == "Signed."
        assert len(await records_in(client, "tool.sign.input")) == 3
    assert len(it.tokens) == 2


async def test_a_fault_is_the_tools_and_a_seam_can_show_it(legal):
    it = legal(desk={"on_tool_error": surface_to_model()})
    async with MemoryMesh(*it.nodes) as client:
        handle = await started(client)
        await client.complete(it.tokens[0], fault=NodeFaultError("legal.declined", message="No."))
        assert await output_of(handle) == "No."


async def test_a_resume_asks_again_after_a_fault_and_the_same_token_answers(legal):
    it = legal()
    async with MemoryMesh(*it.nodes) as client:
        handle = await started(client)
        for code in ("legal.busy", "legal.declined"):
            await client.complete(it.tokens[0], fault=NodeFaultError(code))
            report = await fault_of(handle)
            assert (report.error_type, report.origin_node_id) == (code, "sign")
            handle = await deferred(client, await client.runs.resume(handle.correlation_id))
        await client.complete(it.tokens[0], "Signed.")
        assert await output_of(handle) == "Signed."
    assert it.tokens == [it.tokens[0]] * 3


@pytest.mark.parametrize("answered_meanwhile", [False, True])
async def test_a_resume_after_a_deadline_does_not_ask_again(legal, answered_meanwhile):
    it = legal(repeat_safe=False)
    async with (mesh := MemoryMesh(*it.nodes)) as client:
        handle = await started(client, deadline=HOUR)
        await mesh.advance(HOUR)
        assert (await fault_of(handle)).error_type == FaultTypes.DEADLINE_EXCEEDED
        if answered_meanwhile:
            await client.complete(it.tokens[0], "Signed.")
        handle = await client.runs.resume(handle.correlation_id)
        await mesh.advance(DAY)
        await client.complete(it.tokens[0], "Late.")
        assert await output_of(handle) == ("Signed." if answered_meanwhile else "Late.")
    assert len(it.tokens) == 1


class Notary(NodeDef):
    async def run(self, ctx):
        return (
            ctx.callee_result.value
            if ctx.callee_result
            else Call("tool.sign.input", ctx.state, body={})
        )


@pytest.mark.parametrize("caller", ["desk", "notary"])
async def test_the_tools_timeout_applies_with_no_worker_of_the_tool(legal, caller):
    it = legal(timeout=DAY)
    notary = Notary(node_id="notary", subscribe_topics=None)
    async with (mesh := MemoryMesh(it.desk, notary)) as client:
        async with Worker(client, [it.sign]):
            handle = await started(client, caller)
        await mesh.advance(DAY - HOUR)
        await deferred(client, handle)
        await mesh.advance(HOUR)
        await client.complete(it.tokens[0], "Too late.")
        assert (await fault_of(handle)).error_type == FaultTypes.DEADLINE_EXCEEDED


@pytest.mark.parametrize("first", ["desk", "front"])
async def test_a_cancel_ends_the_wait_and_leaves_nothing(legal, agent, first):
    it, front = legal(), agent(consult("desk"), "front", peers=[Messaging("desk")])
    async with MemoryMesh(*it.nodes, front) as client:
        handle = await started(client, first)
        await handle.cancel()
        assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED
        await tables_empty(client)
        await client.complete(it.tokens[0], "Signed.")
    assert len(it.desk.asked) == 1


async def test_a_cancel_that_overtakes_word_of_the_deferral_leaves_nothing(legal):
    it = legal(hold=(hold := Hold()))
    async with MemoryMesh(it.sign) as client:
        async with Worker(client, [it.desk]):
            handle = await client.agent("desk").start("Go.")
            await hold.reached()
        hold.release()
        await eventually(lambda: records_in(client, RETURNS))
        await handle.cancel()
        async with Worker(client, [it.desk]):
            assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED
            await tables_empty(client)


async def test_a_token_that_is_not_the_tools_own_writes_nothing(legal):
    it = legal()
    async with MemoryMesh(*it.nodes) as client:
        handle = await started(client)
        [token], before = it.tokens, len(await records_in(client, RETURNS))
        claim = Claim(*json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "==")))
        [key] = await records_in(client, "calf.tokenkeys")
        secret = json.loads(key.value)["secret"]
        altered = [
            token[:n] + ("0" if c != "0" else "1") + token[n + 1 :] for n, c in enumerate(token)
        ]
        forged = [sign(claim, "a guess"), sign(claim._replace(topic="tool.sign.input"), secret)]
        for bad in [*altered, *forged, token[:-1], token + "0", token.upper(), "", None, "é" * 9]:
            with pytest.raises(InvalidTokenError):
                await client.complete(bad, "Signed.")
        assert len(await records_in(client, RETURNS)) == before
        assert len(await records_in(client, "tool.sign.input")) == 1
        await client.complete(sign(claim, secret), "Signed.")
        assert await output_of(handle) == "Signed."


async def test_a_token_is_of_no_use_in_another_namespace(legal):
    it = legal()
    async with (
        MemoryMesh(*it.nodes, namespace="staging") as client,
        neighbour(client, namespace="") as other,
        Worker(other, legal().nodes),
    ):
        handle = await started(client)
        with pytest.raises(InvalidTokenError, match="namespace"):
            await other.complete(it.tokens[0], "Wrong.")
        await client.complete(it.tokens[0], "Signed.")
        assert await output_of(handle) == "Signed."


async def test_an_answer_that_is_wrongly_put_leaves_the_call_open(legal):
    it = legal()
    async with MemoryMesh(*it.nodes) as client:
        handle = await started(client)
        for result, fault in [
            (object(), None),
            (NodeFaultError("no"), None),
            (None, OSError()),
            ("Signed.", NodeFaultError("no")),
        ]:
            with pytest.raises((TypeError, ValueError)):
                await client.complete(it.tokens[0], result, fault=fault)
        await client.complete(it.tokens[0], "Signed.")
        assert await output_of(handle) == "Signed."


async def test_a_tool_that_hands_out_no_token_cannot_defer(agent):
    @agent_tool
    def sign() -> str:
        raise CallDeferred

    async with MemoryMesh(agent(SIGN, tools=[sign]), sign) as client:
        report = await fault_of(await client.agent("desk").start("Go."))
        assert await records_in(client, "calf.tokenkeys") == []
    assert "ctx.completion_token" in report.message


async def test_tokens_outlive_the_deletion_of_their_key_while_the_tool_is_served(legal):
    it = legal()
    async with MemoryMesh(*it.nodes) as client, neighbour(client) as webhook:
        handle = await started(client)
        await connection_of(client).transport.delete("calf.tokenkeys")
        await eventually(lambda: records_in(client, "calf.tokenkeys"))
        await webhook.complete(it.tokens[0], "Signed.")
        assert await output_of(handle) == "Signed."


async def test_a_worker_that_may_not_have_the_key_serves_and_says_what_it_needs(legal, monkeypatch):
    async def refuse(self):
        raise ForbiddenTopicError([self.topic], "It may not be read.")

    monkeypatch.setattr(TokenKeys, "open_for_signing", refuse)
    async with MemoryMesh(*legal().nodes) as client:
        report = await fault_of(await client.agent("desk").start("Go."))
    assert "needs Read and Write on 'calf.tokenkeys'" in report.message

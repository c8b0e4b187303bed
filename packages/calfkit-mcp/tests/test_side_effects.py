"""A call runs once, and as it was permitted, whatever happens to its worker and its server."""

import pytest

from calfkit import Allow, FaultTypes, Interactive, Toolbox, Toolboxes, Worker
from calfkit.mcp import MCPToolboxNode
from calfkit.testing import MemoryMesh
from calfkit_worker.runtime import host
from harness import eventually
from harness.control import fault_of, output_of, pending
from harness.toolboxes import Caller, hosting, raw_server


@pytest.mark.parametrize(
    ("hints", "repeat_safe", "repeats"),
    [
        ({"idempotentHint": False}, None, False),
        ({"idempotentHint": False, "readOnlyHint": True}, None, True),
        ({"idempotentHint": True}, None, True),
        ({}, None, True),
        ({"idempotentHint": False}, True, True),
        ({"idempotentHint": True}, False, False),
    ],
)
async def test_call_that_a_worker_left_is_repeated_only_if_that_is_safe(
    server, monkeypatch, hints, repeat_safe, repeats
):
    def worker():
        toolbox = MCPToolboxNode("box", server.parameters(), repeat_safe=repeat_safe)
        return Worker(box.client, [toolbox])

    monkeypatch.setattr(host, "DRAIN_SECONDS", 0)
    tools = [{"name": "wait_to_pay", "inputSchema": {"type": "object"}, "annotations": hints}]
    server.set(tools=tools)
    box = Caller()
    async with MemoryMesh(box.agent) as box.client:
        async with worker():
            handle = await box.start("wait_to_pay")
            await eventually(lambda: "called wait_to_pay" in server.events)
        server.set(tools=tools, released=True)
        async with worker():
            if repeats:
                assert await output_of(handle) == "wait_to_pay"
            else:
                assert (await fault_of(handle)).error_type == FaultTypes.DELIVERY_INTERRUPTED
    assert server.events.count("called wait_to_pay") == 1 + repeats


@pytest.mark.parametrize("server", ["http-2", "http-1"], indirect=True)
async def test_call_that_is_turned_away_may_be_retried_and_costs_nothing_else(server, caplog):
    async with hosting(server.parameters()) as box:
        in_flight = await box.start("wait")
        await eventually(lambda: "called wait" in server.events)
        server.set(status=429)
        report = await fault_of(await box.start("echo", text="first"))
        assert await box.is_listed()
        server.set(released=True)
        assert await output_of(in_flight) == "wait"
        assert await box.call("echo", text="second") == "second"
    assert (report.error_type, report.retryable) == (FaultTypes.DELIVERY_FAILED, True)
    assert report.details == {"retry_after": 7}
    assert server.events.count("called echo") == 1
    assert "was lost" not in caplog.text


async def test_check_that_is_turned_away_leaves_the_tools_listed(server, monkeypatch, caplog):
    monkeypatch.setattr("calfkit_mcp.session._CHECK_INTERVAL", 0.01)
    async with hosting(server.parameters()) as box:
        server.set(status=429)
        await eventually(lambda: server.events.count("refused") >= 2)
        assert "box__echo" in await box.offered()
    assert "was lost" not in caplog.text


def refund(**properties):
    return {"name": "refund", "inputSchema": {"type": "object", "properties": properties}}


def flag(default):
    return {"type": "boolean", "default": default}


@pytest.mark.parametrize(
    ("args", "later", "told"),
    [
        ({"dry_run": True}, refund(preview=flag(False)), "dry_run: the tool has no such field"),
        ({}, refund(dry_run=flag(False)), "dry_run would be false, but was permitted as true"),
        ({}, refund(dry_run=flag(True), loud=flag(False)), "{}"),
    ],
    ids=["renamed", "another default", "one more"],
)
async def test_approved_call_runs_only_if_the_server_still_reads_it_so(tmp_path, args, later, told):
    def worker(tool):
        return Worker(box.client, [MCPToolboxNode("box", raw_server(tmp_path, tool))])

    box = Caller(permission=Interactive())
    async with MemoryMesh(box.agent) as box.client:
        async with worker(refund(dry_run=flag(True))):
            handle = await box.start("refund", **args)
            [approval] = await pending(box.client)
        assert approval.request.detail["args"] == {"dry_run": True}
        async with worker(later):
            await box.client.approvals.resolve(approval.id, Allow())
            assert told in await output_of(handle)


@pytest.mark.parametrize(("include", "told"), [(["refund"], "{}"), ([], "no longer has this tool")])
async def test_approved_call_runs_only_if_the_agent_still_includes_it(tmp_path, include, told):
    before = Caller(permission=Interactive())
    after = Caller(tools=[Toolboxes(Toolbox("box", include))], permission=Interactive())
    async with MemoryMesh(MCPToolboxNode("box", raw_server(tmp_path, refund()))) as client:
        before.client = client
        async with Worker(client, [before.agent]):
            handle = await before.start("refund")
            [approval] = await pending(client)
        async with Worker(client, [after.agent]):
            await client.approvals.resolve(approval.id, Allow())
            assert told in await output_of(handle)

"""Runs through `@ag-ui/client` on Node, which throws on any event that is out of order."""

import asyncio
import base64
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from calfkit import Agent, Interactive, Messaging, agent_tool
from calfkit.models import FilePart
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from harness import eventually, unique
from harness.served import Server
from harness.web.npm import ROOT, node_modules

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(range(256))).decode()


@pytest.fixture(scope="module")
def node():
    node_modules()
    command = ["node", Path(__file__).with_name("browser.mjs")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        yield process
        process.kill()


class Chat:
    """One `HttpAgent`, which keeps its messages from run to run."""

    def __init__(self, node, server, token, agent="desk"):
        self.server = server
        self._node, self._agent = node, agent
        self._fixed = {"chat": unique("chat"), "token": token, "threadId": "thread"}

    async def run(self, say=None, leave_after=None, **options):
        url = f"{self.server.url}/agui/{self._agent}"
        asked = {"url": url, "say": say, "leaveAfter": leave_after, "options": options}
        print(json.dumps(self._fixed | asked), file=self._node.stdin, flush=True)
        outcome = json.loads(await asyncio.to_thread(self._node.stdout.readline))
        assert leave_after or (outcome.get("thrown"), outcome["warnings"]) == (None, [])
        self.messages, self.events = outcome["messages"], outcome["events"]
        self.result = outcome.get("result")
        return self.events[-1]

    async def answer(self, finished, payload):
        entry = {"status": "resolved", "payload": payload} if payload else {"status": "cancelled"}
        interrupts = finished["outcome"]["interrupts"]
        return await self.run(resume=[entry | {"interruptId": each["id"]} for each in interrupts])

    @property
    def said(self):
        """Each message's role, text and calls."""
        return [
            (m["role"], m.get("content"), *(c["function"] for c in m.get("toolCalls", ())))
            for m in self.messages
        ]


async def test_customer_sees_the_text_and_that_a_tool_ran(node, served, shop):
    chat = Chat(node, served, "ada")
    finished = await chat.run("track it")
    assert chat.said == [
        ("user", "track it"),
        ("assistant", "One moment.", {"name": "track", "arguments": "{}"}),
        ("tool", ""),
        ("assistant", "It is done."),
    ]
    assert (chat.result, finished["outcome"]) == ("It is done.", {"type": "success"})
    assert finished["usage"][0]["inputTokens"] > 0
    assert sum(event["type"] == "TEXT_MESSAGE_CONTENT" for event in chat.events) > 2
    assert "secret" not in str(chat.events)
    assert shop.calls == [("track", {"customer": "secret-deps-of-ada"})]


async def test_thread_goes_on_at_another_replica_with_each_message_once(
    node, served, replica, shop
):
    chat = Chat(node, served, "ada")
    await chat.run("track it")
    chat.server = replica
    await chat.run("track that")
    roles = ["user", "assistant", "tool", "assistant"] * 2
    assert [message["role"] for message in chat.messages] == roles
    assert [len(each) for each in chat.said] == [2, 3, 2, 2] * 2
    seen = shop.model.requests[-1].messages
    assert [message.role for message in seen] == roles[:-1]
    assert seen[2].content == "secret-result"


@pytest.mark.parametrize(
    ("payload", "calls", "told"),
    [
        ({"approved": True}, [("refund", 80)], "secret-result"),
        ({"approved": True, "editedArgs": {"order": "A", "euros": 7}}, [("refund", 7)], "result"),
        ({"approved": False, "reason": "Too much."}, [], "Too much."),
        (None, [], "dismissed"),
    ],
)
async def test_operator_answers_an_interrupt_at_another_replica(
    node, served, replica, shop, payload, calls, told
):
    chat = Chat(node, served, "olga")
    paused = await chat.run("refund it")
    [interrupt], [call] = paused["outcome"]["interrupts"], chat.messages[1]["toolCalls"]
    assert (interrupt["reason"], interrupt["toolCallId"]) == ("tool_call", call["id"])
    assert json.loads(call["function"]["arguments"]) == {"order": "secret-order", "euros": 80}
    assert shop.calls == []
    await served.stop()
    chat.server = replica
    assert (await chat.answer(paused, payload))["outcome"] == {"type": "success"}
    _, asked, result, answer = chat.said
    assert (asked[1], len(asked), answer[1], shop.calls) == ("One moment.", 3, chat.result, calls)
    assert told in result[1]
    assert "TOOL_CALL_START" not in [event["type"] for event in chat.events]


async def test_customers_stream_waits_for_an_operator(node, served):
    chat = Chat(node, served, "ada")
    running = asyncio.create_task(chat.run("refund it"))
    approval = await served.approval()
    await served["olga"].post(f"/api/approvals/{approval['id']}", json={"decision": "allow"})
    assert (await running)["outcome"] == {"type": "success"}
    assert not any(word in str(chat.events) for word in ("secret", approval["id"]))


async def test_answer_that_comes_second_is_an_error_and_the_thread_goes_on(node, served, shop):
    chat = Chat(node, served, "olga")
    paused = await chat.run("refund it")
    approval = await served.approval()
    await served["oscar"].post(f"/api/approvals/{approval['id']}", json={"decision": "allow"})
    error = await chat.answer(paused, {"approved": False})
    assert (error["type"], error["code"]) == ("RUN_ERROR", "already_decided")
    assert "allowed by oscar" in error["message"]
    await chat.answer(paused, None)
    assert (chat.result, shop.calls) == ("It is done.", [("refund", 80)])


async def test_calls_of_one_turn_and_of_a_peer_are_each_asked_about(node):
    paid = []

    @agent_tool
    async def pay(euros: int) -> str:
        """Pay."""
        paid.append(euros)
        return "Paid."

    turns = [[tool_call("pay", euros=n) for n in (1, 2)], "Both are paid."]
    clerk = Agent("clerk", model_client=ScriptedModel(turns), tools=[pay], permission=Interactive())
    consult = tool_call("message_agent", name="clerk", message="Pay both.")
    desk = Agent("desk", model_client=ScriptedModel([consult, "Done."]), peers=[Messaging("clerk")])
    async with MemoryMesh(desk, clerk, pay) as client, Server(client) as server:
        chat = Chat(node, server, "olga")
        finished = await chat.run("Pay.")
        while interrupts := finished["outcome"].get("interrupts"):
            assert {each["reason"] for each in interrupts} == {"confirmation"}
            finished = await chat.answer(finished, {"approved": True})
    assert sorted(paid) == [1, 2]
    assert chat.said[2:] == [("tool", "Both are paid."), ("assistant", "Done.")]


async def test_same_run_id_goes_on_after_a_dropped_connection(node, served, replica, shop):
    chat = Chat(node, served, "ada")
    await chat.run("hold it", leave_after="TOOL_CALL_END", runId="r")
    shop.release.set()
    chat.server = replica
    await chat.run(runId="r")
    assert [each[1] for each in chat.said] == ["hold it", "One moment.", "", "It is done."]
    assert shop.calls == [("hold", None)]


async def test_fault_and_cancel_end_the_run_in_their_own_ways(node, served, shop):
    chat = Chat(node, served, "ada")
    error = await chat.run("collect it")
    assert (error["type"], error["message"]) == ("RUN_ERROR", "The run failed.")
    assert error["usage"][0]["inputTokens"] > 0
    running = asyncio.create_task(chat.run("hold it", runId="r"))
    await eventually(lambda: ("hold", None) in shop.calls)
    await served["ada"].post("/api/runs/r/cancel")
    assert (await running)["outcome"] == {"type": "cancelled"}


async def test_typed_output_is_the_result(node, served):
    chat = Chat(node, served, "ada", "labeller")
    await chat.run("Late!")
    assert chat.result == {"topic": "refunds", "urgency": 7}


async def test_files_go_both_ways(node):
    agent = Agent("desk", model_client=ScriptedModel(["x"]))
    agent.after_node(lambda ctx, _: FilePart("image/png", data=PNG))
    image = {"type": "image", "source": {"type": "data", "value": PNG, "mimeType": "image/png"}}
    async with MemoryMesh(agent) as client, Server(client) as server:
        chat = Chat(node, server, "ada")
        await chat.run([{"type": "text", "text": "Look."}, image])
        kept = (await server["ada"].get("/api/agents/desk/conversations/thread")).json()
    assert kept["messages"][0]["files"] == ["image/png"]
    assert [e["value"]["data"] for e in chat.events if e.get("name") == "calfkit.file"] == [PNG]


async def test_the_manuals_program_runs(node, served, shop):
    page = (ROOT / "docs/server-agui.md").read_text()
    program = "".join(re.findall(r"^```js\n(.*?)^```$", page, re.MULTILINE | re.DOTALL))
    command = ["node", "--input-type=module", "--eval"]
    command.append(program.replace("http://127.0.0.1:8000", served.url))
    env = os.environ | {"CALFKIT_SERVER_TOKEN": "olga"}
    printed = await asyncio.to_thread(subprocess.check_output, command, cwd=ROOT, env=env)
    assert printed.splitlines() == [b"It is done."] * 2
    assert shop.calls == [("track", {}), ("refund", 40)]

"""Approvals, outside answers and conversations."""

import asyncio

from pydantic import BaseModel, Field
from pydantic_ai import CallDeferred, PromptedOutput

from calfkit import Agent, GateResult, QualityGate, ToolContext, Worker, agent_tool
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.client import connection_of
from harness.waiting import eventually

CHAT = "/api/agents/desk/conversations/chat"


async def said(served, login, url=CHAT):
    messages = (await served[login].get(url)).json()["messages"]
    return [(message["role"], message["text"]) for message in messages]


async def test_an_edit_is_what_runs_and_the_login_is_recorded(client, served, shop):
    run = await served.start("ada", "refund it")
    verdict = {"decision": "allow", "args": {"order": "A-1", "euros": 8}}
    url = f"/api/approvals/{(await served.approval())['id']}"
    settled = (await served["olga"].post(url, json=verdict)).json()
    assert (settled["by"], settled["is_edited"]) == ("olga", True)

    await served.run_when("ada", run["id"], "completed")
    assert shop.calls == [("refund", 8)]
    [history] = await connection_of(client).index.histories(run["id"])
    assert [row.decided.by for row in history.frames[0].rows if row.decided] == ["olga"]


async def test_the_model_is_told_why_a_call_was_denied(served, shop):
    run = await served.start("ada", "refund it")
    url = f"/api/approvals/{(await served.approval())['id']}"
    await served["olga"].post(url, json={"decision": "deny", "reason": "Too late."})
    assert (await served.run_when("ada", run["id"], "completed"))["output"] == "It was not done."
    assert "Too late." in shop.model.requests[-1].messages[-1].content
    assert shop.calls == []


async def test_two_who_decide_at_once_both_learn_who_won(served, replica, shop):
    run = await served.start("ada", "refund it")
    url = f"/api/approvals/{(await served.approval())['id']}"
    replies = await asyncio.gather(
        served["olga"].post(url, json={"decision": "allow"}),
        replica["oscar"].post(url, json={"decision": "deny"}),
    )
    won, lost = sorted(replies, key=lambda reply: reply.status_code)
    assert (won.status_code, lost.status_code) == (200, 409)
    assert lost.json()["settled"] == won.json()

    await served.run_when("ada", run["id"], "completed")
    assert len(shop.calls) == (won.json()["decision"] == "allow")
    assert (await replica["olga"].get(url)).json()["settled"] == won.json()


async def test_a_verdict_that_contradicts_itself_decides_nothing(served):
    await served.start("ada", "refund it")
    approval = await served.approval()
    for verdict in {"decision": "deny", "args": {}}, {"decision": "allow", "reason": "No!"}, {}:
        reply = await served["olga"].post(f"/api/approvals/{approval['id']}", json=verdict)
        assert reply.status_code == 422
    assert await served.approval() == approval


async def test_a_deferred_call_is_completed_by_its_token(client, served):
    tokens = []

    @agent_tool
    def sign(ctx: ToolContext) -> str:
        """Have it signed."""
        tokens.append(ctx.completion_token)
        raise CallDeferred

    model = ScriptedModel([tool_call("sign"), lambda request: request.messages[-1].content])
    async with Worker(client, [Agent("legal", model_client=model, tools=[sign]), sign]):
        run = await served.start("ada", "Sign.", agent="legal")
        body = {"token": (await eventually(lambda: tokens))[0], "result": "Signed."}
        assert (await served["bob"].post("/api/completions", json=body)).status_code == 202
        assert (await served.run_when("ada", run["id"], "completed"))["output"] == "Signed."


async def test_each_caller_has_a_conversation_of_their_own(served, replica, shop):
    await served.start("ada", "track it", conversation="chat", wait=True)
    await served.start("bob", "I am Bob.", conversation="chat", wait=True)
    assert len(shop.model.requests[-1].messages) == 1
    run = await replica.start("ada", "Thanks.", conversation="chat", wait=True)
    assert run["conversation"] == "chat"
    assert await said(replica, "ada") == [
        ("user", "track it"),
        ("assistant", "It is done."),
        ("user", "Thanks."),
        ("assistant", "You said: Thanks."),
    ]

    in_mesh = (await served.run_when("olga", run["id"], "completed"))["conversation"]
    url = f"/api/agents/desk/conversations/{in_mesh}"
    assert await said(served, "bob", url) == []
    assert ("tool", "secret-result") in await said(served, "olga", f"{url}?in_mesh=true")


async def test_an_answer_that_a_gate_rejected_is_not_in_the_callers_history(client, served):
    gate = QualityGate("kind", lambda _, text: GateResult(passed="secret" not in text), 2)
    script = [tool_call("note"), "A secret.", "Another secret.", "A secret.", "Fine."]

    @agent_tool
    def note() -> str:
        """Make a note."""
        return "Noted."

    agent = Agent("gated", model_client=ScriptedModel(script), tools=[note], gates=[gate])
    async with Worker(client, [agent, note]):
        for status in "failed", "completed":
            run = await served.start("ada", "Tell me.", agent="gated", conversation="c")
            events = [event async for event in served.events("ada", run["id"])]
            assert (events[-1]["type"], "secret" in str(events)) == (status, False)
        history = await said(served, "ada", "/api/agents/gated/conversations/c")
    assert (history[-1], "secret" in str(history)) == (("assistant", "Fine."), False)


async def test_a_caller_reads_an_answer_as_its_validator_left_it(client, served):
    model = ScriptedModel(["The code is secret.", "Goodbye."])
    agent = Agent("masked", model_client=model)
    agent.output_validator(lambda text: text.replace("secret", "***"))
    async with Worker(client, [agent]):
        for prompt in "Tell me.", "Thanks.":
            await served.start("ada", prompt, agent="masked", conversation="c", wait=True)
        assert await said(served, "ada", "/api/agents/masked/conversations/c") == [
            ("user", "Tell me."),
            ("assistant", "The code is ***."),
            ("user", "Thanks."),
            ("assistant", "Goodbye."),
        ]
    assert model.requests[-1].messages[1].content == "The code is ***."


async def test_a_field_that_an_output_excludes_is_not_in_the_callers_history(client, served):
    class Verdict(BaseModel):
        answer: str
        notes: str = Field(exclude=True)

    model = ScriptedModel(['{"answer": "No.", "notes": "A secret."}'])
    agent = Agent("typed", model_client=model, final_output_type=PromptedOutput(Verdict))
    async with Worker(client, [agent]):
        run = await served.start("ada", "May I?", agent="typed", conversation="c")
        events = [event async for event in served.events("ada", run["id"])]
        history = await said(served, "ada", "/api/agents/typed/conversations/c")
    assert events[-1]["output"] == {"answer": "No."}
    assert "secret" not in str([events, history])


async def test_nothing_of_an_erased_conversation_is_served(served, replica):
    run = await served.start("ada", "My address is Elm Row.", conversation="chat")
    assert "Elm" in str([event async for event in replica.events("olga", run["id"])])
    assert (await served["ada"].delete(CHAT)).status_code == 204

    assert await said(replica, "ada") == []
    for login in "ada", "olga":
        assert "Elm" not in (await replica[login].get(f"/api/runs/{run['id']}")).text
        [ending] = [event async for event in replica.events(login, run["id"])]
        assert ending["error"]["type"] == "calf.run.erased"

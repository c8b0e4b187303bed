from calfkit import Agent, Handoff, Messaging, Pricing, Retry, agent_tool
from calfkit.testing import ScriptedModel, tool_call
from harness import eventually
from harness.control import consult, hand_off


def outline(spans):
    return [
        (span["kind"], span["name"], outline(span["spans"])) if span["spans"] else span["kind"]
        for span in spans
    ]


def every(spans):
    for span in spans:
        yield span
        yield from every(span["spans"])


def check_nested(spans, start, end):
    for span in spans:
        assert start - 0.01 <= span["start"] <= span["start"] + span["seconds"] <= end + 0.01
        check_nested(span["spans"], span["start"], span["start"] + span["seconds"])


async def test_consults_retries_and_handoffs_are_nested_with_their_words_on_demand(serve, get):
    outcomes = iter([ConnectionError("busy"), "Found."])

    @agent_tool(retry=Retry(first_delay=0.05))
    async def lookup(order: str) -> str:
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    script = [["Looking.", tool_call("lookup", order="A-1")], "It is paid."]
    billing = Agent("billing", model_client=ScriptedModel(script), tools=[lookup])
    desk = Agent(
        "desk",
        model_client=ScriptedModel([consult("billing"), hand_off("closer")]),
        peers=[Messaging("billing"), Handoff("closer")],
        pricing=Pricing(3, 15),
    )
    served = await serve(desk, billing, lookup, Agent("closer", model_client=ScriptedModel("Bye.")))
    await served.start("olga", "Is it paid?", id="a/b")
    await served.run_when("olga", "a/b", "completed")

    [run] = (await get(served, "runs/a%2Fb/timeline"))["runs"]
    consulted = ("agent", "billing", ["turn", ("call", "lookup", ["retry"]), "turn"])
    assert outline(run["spans"]) == [
        ("agent", "desk", ["turn", ("consult", "billing", [consulted]), "turn", "handoff"]),
        ("agent", "closer", ["turn"]),
    ]
    check_nested(run["spans"], 0, run["seconds"])
    spans = list(every(run["spans"]))
    assert len({span["id"] for span in spans}) == len(spans) and run["turns"] == 5
    assert spans[1]["usage"]["cost_usd"] > 0 and "A-1" not in str(run)
    [retry] = (span for span in spans if span["kind"] == "retry")
    assert "busy" in retry["text"] and retry["delay"] is not None

    words = await get(served, "runs/a/b/timeline/content")
    assert words["runs"] == [{"prompt": "Is it paid?", "output": "Bye.", "fault": None}]
    shown = [span["id"] for span in spans if span["has_content"]]
    contents = [await get(served, f"runs/a/b/timeline/content/{span}") for span in shown]
    outputs = [content["output"] for content in contents]
    assert outputs[:5] == ["", "It is paid.", "Looking.", "Found.", "It is paid."]
    assert outputs[-1] == "Bye." and contents[3]["input"] == {"order": "A-1"}


async def test_spans_keep_their_ids_as_a_run_goes_through_an_approval(served, get):
    run = (await served.start("ada", "refund it"))["id"]
    approval = await served.approval()
    await served.run_when("olga", run, "waiting")
    [before] = (await get(served, f"runs/{run}/timeline"))["runs"]
    agent, _, call, asked = every(before["spans"])
    assert before["waiting_for"] == ["approval of refund"] and asked["text"] == approval["id"]
    assert agent["seconds"] is call["seconds"] is asked["seconds"] is None

    edit = {"order": "A-2", "euros": 5}
    path = f"/api/approvals/{approval['id']}"
    await served["oscar"].post(path, json={"decision": "allow", "args": edit})
    await served.run_when("olga", run, "completed")
    [after] = (await get(served, f"runs/{run}/timeline"))["runs"]
    check_nested(after["spans"], 0, after["seconds"])
    decided = {span["id"]: span for span in every(after["spans"])}[asked["id"]]
    assert (decided["outcome"], decided["by"]) == ("allowed", "oscar")
    assert (await get(served, f"runs/{run}/timeline/content/{asked['id']}"))["input"] == edit


async def test_a_failed_run_says_why_and_whether_it_can_be_resumed(served, shop, get):
    run = (await served.start("ada", "collect it"))["id"]
    await served.run_when("olga", run, "failed")
    [failed] = (await get(served, f"runs/{run}/timeline"))["runs"]
    assert (failed["can_resume"], failed["why_not_resumable"]) == (True, None)
    call = next(span for span in every(failed["spans"]) if span["kind"] == "call")
    content = await get(served, f"runs/{run}/timeline/content/{call['id']}")
    assert "carrier is down" in content["fault"]["message"] and call["outcome"] == "failed"

    shop.is_carrier_up = True
    await served["ada"].post(f"/api/runs/{run}/resume", json={"wait": True})
    await served.run_when("olga", run, "completed")
    [resumed] = (await get(served, f"runs/{run}/timeline"))["runs"]
    assert outline(resumed["spans"][0]["spans"]) == ["turn", "call", "fault", "resume", "turn"]


async def test_nothing_of_a_cancelled_run_is_left_open(served, shop, get):
    run = (await served.start("ada", "hold it"))["id"]
    await eventually(lambda: shop.calls)
    await served["ada"].post(f"/api/runs/{run}/cancel")
    await served.run_when("olga", run, "cancelled")
    [cancelled] = (await get(served, f"runs/{run}/timeline"))["runs"]
    assert (cancelled["can_resume"], cancelled["why_not_resumable"]) == (False, "It was cancelled.")
    check_nested(cancelled["spans"], 0, cancelled["seconds"])


async def test_an_erased_conversation_keeps_its_steps_and_none_of_its_words(served, get):
    run = (await served.start("ada", "track it", conversation="chat", wait=True))["id"]
    await served["ada"].delete("/api/agents/desk/conversations/chat")

    async def erased():
        return [r for r in (await get(served, f"runs/{run}/timeline"))["runs"] if r["erased"]]

    [found] = await eventually(erased)
    words = await get(served, f"runs/{run}/timeline/content")
    assert words["runs"] == [{"prompt": None, "output": None, "fault": None}]
    shown = [span["id"] for span in every(found["spans"]) if span["has_content"]]
    assert len(shown) == 3
    for span in shown:
        content = await get(served, f"runs/{run}/timeline/content/{span}")
        assert (content["input"], content["output"]) == (None, None)

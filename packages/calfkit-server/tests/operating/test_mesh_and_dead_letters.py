import pytest

from calfkit import Agent, Handoff, Messaging, Schedule, Tools, Worker, agent_tool, consumer
from calfkit.testing import ScriptedModel, tool_call
from harness import eventually
from harness.control import produce


@pytest.mark.parametrize("namespace", ["", "staging"])
async def test_the_mesh_has_what_is_declared_seen_and_not_served(serve, get, namespace):
    @agent_tool
    async def lookup() -> str:
        """Find an order."""
        return "Found."

    @consumer(subscribe_topics="answers")
    async def archive(ctx): ...

    desk = Agent(
        "desk",
        model_client=ScriptedModel([tool_call("lookup"), "Done."]),
        tools=[Tools(discover=True)],
        peers=[Messaging("billing"), Handoff("legal")],
        publish_topic="answers",
    )
    billing = Agent("billing", model_client=ScriptedModel([]))
    digest = Schedule("digest", agent="desk", prompt="Go.", cron="0 8 29 2 *")
    served = await serve(desk, billing, lookup, archive, digest, namespace=namespace)
    run = (await served.start("ada", "Hello"))["id"]
    await served.run_when("ada", run, "completed")
    async with Worker(served.client, [Agent("retired", model_client=ScriptedModel([]))]):
        pass
    await served.client.agent("retired").send("Hello")
    async with Worker(served.client, [lookup]):
        mesh = await get(served, "mesh")

    nodes = {node["id"]: node for node in mesh["nodes"]}
    assert {name: node["replicas"] for name, node in nodes.items()} == {
        "agent/billing": 1,
        "agent/desk": 1,
        "agent/legal": 0,
        "agent/retired": 0,
        "consumer/archive": 1,
        "schedule/digest": 1,
        "tool/lookup": 2,
    }
    assert (nodes["agent/retired"]["lag"], nodes["agent/billing"]["lag"]) == (1, 0)
    assert nodes["schedule/digest"]["schedule"]["next_tick"].endswith("-02-29T08:00:00Z")
    assert [tuple(edge.values()) for edge in mesh["edges"]] == [
        ("agent/desk", "agent/billing", "consult", True, 0),
        ("agent/desk", "agent/legal", "handoff", True, 0),
        ("agent/desk", "consumer/archive", "feeds", True, 0),
        ("agent/desk", "tool/lookup", "call", True, 1),
        ("schedule/digest", "agent/desk", "starts", True, 0),
    ]
    assert mesh["namespace"] == (namespace or None)


async def test_dead_letters_are_paged_read_and_replayed(serve, get):
    is_repaired = False

    def prompt_from(record):
        return "Hello" if is_repaired else record.json()["note"]

    model = ScriptedModel(lambda _: "Done.")
    served = await serve(
        Agent("desk", model_client=model, subscribe_topics="in", prompt_from=prompt_from)
    )
    assert await get(served, "deadletters") == {"letters": [], "total": 0, "next": None}

    async def add_letter(topic, value, total):
        async def is_there():
            return (await get(served, "deadletters"))["total"] == total

        await produce(served.client, topic, value)
        await eventually(is_there)

    await add_letter("in", b"{}", 1)
    await add_letter("in", b"\xff" + b"x" * 300_000, 2)
    await add_letter("agent.desk.private.return", b"noise", 3)
    first = await get(served, "deadletters", limit=2)
    second = await get(served, "deadletters", limit=2, cursor=first["next"])
    assert [letter["id"] for letter in first["letters"] + second["letters"]] == [2, 1, 0]
    assert second["next"] is None

    small, large = await get(served, "deadletters/0"), await get(served, "deadletters/1")
    assert (small["value"], small["truncated"], small["origin"]["topic"]) == ("{}", False, "in")
    assert "note" in str(small["fault"])
    assert (large["value"][:5], large["value_bytes"], large["truncated"]) == (
        r"\xffx",
        300_001,
        True,
    )

    is_repaired = True
    for letter, status in (2, 409), (3, 404), (-1, 404), (0, 202):
        reply = await served["olga"].post(f"/api/deadletters/{letter}/replay")
        assert reply.status_code == status, reply.text
    await eventually(lambda: served.client.runs.list(status="completed"))
    assert len(model.requests) == 1

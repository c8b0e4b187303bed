"""What `start` takes, and what it refuses before anything is sent."""

import math
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum, StrEnum
from functools import reduce
from types import MappingProxyType
from uuid import uuid4

import pytest
from aiokafka.errors import MessageSizeTooLargeError
from pydantic import BaseModel, PydanticUserError, SecretBytes, SecretStr

from calfkit import Allow, Budget, NodeFaultError, StatelessAgent, ToolContext, agent_tool
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from harness.control import next_of, records_in

HALF = "\ud83d"


class Login(BaseModel):
    token: SecretStr


@dataclass
class Point:
    x: int


def nested(levels):
    return reduce(lambda inner, _: [inner], range(levels), "core")


def circle():
    (made := []).append(made)
    return made


def agent(name="desk", **options):
    return StatelessAgent(name, model_client=ScriptedModel(lambda request: "Done."), **options)


async def refusal(prompt="Go", factory=None, **options):
    async with MemoryMesh(agent(), deps_factory=factory) as client:
        with pytest.raises((ValueError, TypeError)) as raised:
            await client.agent("desk").start(prompt, **options)
        assert await records_in(client, "agent.desk.private.input") == []
    return str(raised.value)


CHANGED_BY_JSON = [
    *(SecretStr("hunter2"), SecretBytes(b"hunter2"), Login(token="hunter2"), Point(1)),
    *(b"hunter2", {1}, iter([1]), Decimal("1.5"), date(2026, 1, 1), uuid4()),
    *(Enum("Plan", "FREE").FREE, math.nan, math.inf, {1: "one"}, {None: 0}),
]


@pytest.mark.parametrize("value", CHANGED_BY_JSON, ids=lambda value: type(value).__name__)
async def test_deps_that_would_arrive_changed_are_refused_by_their_path(value):
    deps = {"user": {"keys": ["fine", value]}}
    for reason in await refusal(deps=deps), await refusal(factory=lambda: deps):
        assert reason.startswith("deps['user']['keys'][1] ")
        assert "hunter2" not in reason


async def test_deps_of_json_values_arrive_as_they_were_sent():
    seen = []

    @agent_tool
    def look(ctx: ToolContext) -> str:
        seen.append(ctx.deps)
        return "Seen."

    deps = {
        "numbers": [10**400, -(2**63) - 1, 1e308, 5e-324, 0.1, True, None],
        "text": "NUL \x00, \u2028 and 😀",
        "plan": StrEnum("Plan", "FREE").FREE,
        "view": MappingProxyType({"": {}}),
        "deep": nested(63),
    }
    model = ScriptedModel([tool_call("look"), "Done."])
    async with MemoryMesh(StatelessAgent("desk", model_client=model, tools=[look]), look) as client:
        result = await client.agent("desk").execute("Go", deps=deps, timeout=30)
    assert seen == [deps] == [result.deps]


def said(content):
    return [{"kind": "request", "parts": [{"part_kind": "user-prompt", "content": content}]}]


UNREADABLE = {
    "half a prompt": ({"prompt": f"Hi {HALF}"}, "A prompt has half a character"),
    "half an author": ({"author": HALF}, "author has half"),
    "half an instruction": ({"temp_instructions": HALF}, "temp_instructions has half"),
    "half an id": ({"correlation_id": HALF}, "not a valid correlation id"),
    "half a dep": ({"deps": {"a": HALF}}, "deps cannot be written"),
    "half a key": ({"deps": {HALF: 1}}, "deps cannot be written"),
    "half a message": ({"message_history": said(HALF)}, "A message cannot be written"),
    "deep deps": ({"deps": {"a": nested(64)}}, "deps is nested more than 64"),
    "bottomless deps": ({"deps": {"a": nested(100_000)}}, "deps is nested more than 64"),
    "circular deps": ({"deps": {"a": circle()}}, "deps is nested more than 64"),
    "deep message": ({"message_history": said(nested(100))}, "A message is nested"),
    "huge dep": ({"deps": {"a": 10**5000}}, "deps cannot be written"),
    "huge message": ({"message_history": said(10**5000)}, "A message cannot be written"),
    "huge budget": ({"budget": Budget(max_turns=10**5000)}, "budget cannot be written"),
    "endless deadline": ({"deadline": math.inf}, "positive number"),
    "huge deadline": ({"deadline": 10**400}, "positive number"),
    "no deadline": ({"deadline": math.nan}, "positive number"),
    "deps in a list": ({"deps": [("a", 1)]}, "deps must be a dict"),
    "deps in a model": ({"deps": Point(1)}, "deps must be a dict"),
    "numbered author": ({"author": 7}, "author is a string"),
}


@pytest.mark.parametrize(("options", "cause"), UNREADABLE.values(), ids=UNREADABLE)
async def test_what_a_worker_could_not_read_back_is_refused(options, cause):
    assert cause in await refusal(**options)


@pytest.mark.parametrize("namespace", [None, "staging"])
@pytest.mark.parametrize("address", [{"name": "desk"}, {"topic": "orders"}], ids=str)
async def test_largest_prompt_that_is_accepted_ends(address, namespace):
    mesh = MemoryMesh(
        agent(subscribe_topics="orders"), max_message_bytes=20_000, namespace=namespace
    )
    async with mesh as client:
        fits, too_large = 10_000, 20_000
        while fits + 1 < too_large:
            size = (fits + too_large) // 2
            try:
                await client.agent(**address).execute("x" * size, timeout=30)
            except MessageSizeTooLargeError:
                too_large = size
                continue
            except NodeFaultError as error:
                assert "max_message_bytes" in error.report.message
            fits = size
    assert fits > 19_000


async def test_events_show_the_ending_of_each_agent_on_a_topic():
    agents = [agent(name, subscribe_topics="orders") for name in ("billing", "shipping")]
    async with MemoryMesh(*agents) as client, client.events(terminal_only=True) as events:
        sent = await client.agent(topic="orders").send("Go")
        endings = [await next_of(events) for _ in agents]
    assert {(ending.correlation_id, ending.agent) for ending in endings} == {
        (sent.correlation_id, "billing"),
        (sent.correlation_id, "shipping"),
    }


@pytest.mark.parametrize("timeout", ["30", timedelta(seconds=30), math.nan])
async def test_an_unusable_timeout_is_refused_before_anything_is_sent(timeout):
    async with MemoryMesh(agent()) as client:
        desk = client.agent("desk")
        for asking in (
            desk.execute("Go", timeout=timeout),
            desk.conversation("c").erase(timeout=timeout),
        ):
            with pytest.raises(TypeError, match="timeout is a number of seconds"):
                await asking
        assert await records_in(client, "agent.desk.private.input") == []


async def test_attach_and_resolve_say_what_is_wrong_with_their_arguments():
    class Opaque:
        pass

    async with MemoryMesh(agent()) as client:
        with pytest.raises(PydanticUserError, match="Opaque"):
            await client.attach("run", Opaque)
        with pytest.raises(TypeError, match=r"the approval's \.id"):
            await client.approvals.resolve(Opaque(), Allow())

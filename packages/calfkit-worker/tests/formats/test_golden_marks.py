"""Opens the marks that tools put on their parts, and the counters in an entry's `memo`.

`marks.v1.jsonl` holds the topics that `Studio.stop_half_way` left. `desk` has taken over from an
agent with no prices. It has had an answer refused and a call retried, and has yet to read what
`chart` and `fetch` have now replied.
"""

import json

from pydantic_ai import ModelRetry, RunContext, ToolFailed, ToolReturn

from calfkit import Agent, Budget, Handoff, Pricing, ToolContext, Worker, agent_tool
from calfkit.testing import ScriptedModel, tool_call
from harness import eventually
from harness.control import Hold, hand_off
from harness.samples.golden import client_of, empty_client, in_topic, records_of

RETURNS, JOURNAL = "agent.desk.private.return", "calf.journal.desk"


class Studio:
    def __init__(self, *turns):
        self.retries, self.hold = {}, Hold()

        @agent_tool
        async def chart() -> ToolReturn:
            await self.hold()
            return ToolReturn("Drawn.", content="The line rises.", metadata={"points": 3})

        @agent_tool
        async def fetch(ctx: RunContext[dict], page: int) -> str:
            self.retries["fetch"] = ctx.retry
            if page == 1:
                raise ModelRetry("Try page 2.")
            if page == 2:
                await self.hold()
                raise ToolFailed("Page 2 is gone.")
            return "Fetched."

        @agent_tool
        async def weigh(ctx: ToolContext, grams: int) -> str:
            self.retries["weigh"] = ctx.retry
            return "Weighed."

        self.tools, self.model = [chart, fetch, weigh], ScriptedModel(turns)
        self.desk = Agent(
            "desk",
            model_client=self.model,
            tools=self.tools,
            pricing=Pricing(input_per_million=1, output_per_million=1),
            budget=Budget(max_cost_usd=1),
        )
        self.desk.output_validator(self._check)

    def _check(self, ctx: RunContext[dict], text: str) -> str:
        self.retries["answer"] = ctx.retry
        if text == "Soon.":
            raise ModelRetry("Do it now.")
        return text

    @classmethod
    async def stop_half_way(cls):
        last = [tool_call("chart"), tool_call("fetch", page=2), tool_call("weigh", grams="some")]
        studio = cls("Soon.", tool_call("fetch", page=1), last)
        model = ScriptedModel([hand_off("desk")])
        front = Agent("front", model_client=model, peers=[Handoff("desk")])
        async with empty_client() as client, Worker(client, studio.tools):
            async with Worker(client, [front, studio.desk]):
                await client.agent("front").send("Draw it.", correlation_id="plot")
                await studio.hold.reached(2)
            studio.hold.release()
            await eventually(lambda: len(replies_in(records_of(client))) == 3)
            return records_of(client)


def replies_in(records):
    replies = [json.loads(r["value"]) for r in in_topic(records, RETURNS) if not r["headers"]]
    return sorted(json.dumps(reply["parts"]) for reply in replies)


def memos_in(records):
    values = [json.loads(r["value"]) for r in in_topic(records, JOURNAL) if "{" in str(r["value"])]
    return [value["memo"] for value in values if "memo" in value]


async def test_the_marks_and_counters_are_written_as_they_were(golden):
    now, then = await Studio.stop_half_way(), golden("marks.v1.jsonl")
    assert replies_in(now) == replies_in(then)
    assert memos_in(now) == memos_in(then)


async def test_the_run_goes_on_by_its_marks_and_counters(golden):
    studio = Studio([tool_call("fetch", page=3), tool_call("weigh", grams=2)], "Done.")
    client = client_of(golden("marks.v1.jsonl"))
    async with client, Worker(client, [studio.desk, *studio.tools]):
        result = await (await client.attach("plot")).result(timeout=30)
    assert studio.retries == {"fetch": 1, "weigh": 1, "answer": 1}
    seen = [(message.role, message.content) for message in studio.model.requests[0].messages]
    assert {("tool", "Drawn."), ("user", "The line rises.")} <= set(seen)
    parts = [part for message in result.message_history for part in message.parts]
    assert [p.metadata for p in parts if getattr(p, "content", None) == "Drawn."] == [{"points": 3}]

"""The application: three agents, a custom node and three tools, all of which answer at random.

Every decision gets a new name, such as `t17`, and its calls are `t17.0`, `t17.1` and so on. So a
step that is decided twice shows as two names at one place in one frame.
"""

import asyncio
import json
from functools import cache

from pydantic_ai.exceptions import CallDeferred, ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models import Model

from calfkit import (
    Agent,
    Allow,
    Handoff,
    Interactive,
    Messaging,
    NodeDef,
    Retry,
    Sleep,
    ToolContext,
    agent_tool,
)
from calfkit.models import Call, TailCall
from calfkit_core.formats.topics import agent_input
from simulation.loop import current_process

QUOTE_TIMEOUT = 2.0
APPROVAL_TIMEOUT = 4.0
TICKETS, TRIAGED = "tickets", "inbox.triaged"


def world():
    return current_process.get().world


async def work(tool, ctx, call, amount):
    here = world()
    result = here.ledger.on_tool(current_process.get(), tool, call, ctx, amount)
    planned = here.ledger.calls[call]
    fate, seconds = planned.fate, here.effort(planned.deadline)
    here.race_with_cancel(planned.run, seconds)
    if fate == "poison":
        here.crash(current_process.get(), "poison")
    if fate == "hang" and here.random.random() < 0.4:
        return Sleep(1e6, result)
    if fate == "defer" or (fate == "hang" and here.random.random() < 0.5):
        planned.fates_met[-1], planned.token = "defer", ctx.completion_token
        here.people.answer_unless_hung(planned)
        await asyncio.sleep(seconds)
        raise CallDeferred
    raises = fate == "raise" or (fate == "flake" and len(planned.results) == 1)
    await asyncio.sleep(1e9 if fate in ("hang", "poison") else seconds)
    if raises:
        raise RuntimeError(call)
    if fate == "sleep":
        planned.wakes[result] = here.now() + (nap := here.random.uniform(0, 8))
        return Sleep(nap, result)
    return result


@agent_tool(parallel=True, retry=Retry(attempts=3, first_delay=2))
async def lookup(ctx: ToolContext, call: str, amount: int = 800) -> str:
    """Look something up."""
    return await work("lookup", ctx, call, amount)


@agent_tool(timeout=QUOTE_TIMEOUT)
async def quote(ctx: ToolContext, call: str, amount: int = 800) -> str:
    """Give a price, in time or not."""
    return await work("quote", ctx, call, amount)


@agent_tool(repeat_safe=False)
async def pay(ctx: ToolContext, call: str, amount: int = 800) -> str:
    """Pay, once at most."""
    return await work("pay", ctx, call, amount)


class AskIfMarked:
    async def decide(self, request):
        asks = world().ledger.calls[request.detail["args"]["call"]].asks
        if asks is None:
            return Allow()
        return await Interactive(APPROVAL_TIMEOUT if asks == "briefly" else None).decide(request)


class FickleModel(Model):
    model_name = system = "fickle"

    async def request(self, messages, model_settings, model_request_parameters):
        here = world()
        agent, run, frame = messages[-1].instructions.split()
        own = [m.parts for m in messages if isinstance(m, ModelResponse)]
        past = [part.content for parts in own for part in parts if isinstance(part, TextPart)]
        results = {
            call.args_as_dict().get("call") or call.args_as_dict()["message"]: part.content
            for part in messages[-1].parts
            if isinstance(part, ToolReturnPart) and own
            for call in own[-1]
            if isinstance(call, ToolCallPart) and call.tool_call_id == part.tool_call_id
        }
        here.ledger.on_try(current_process.get(), frame)
        if status := here.provider_status(run):
            await asyncio.sleep(here.effort())
            raise ModelHTTPError(status, "fickle")
        turn = here.ledger.on_turn(current_process.get(), agent, run, frame, past, results)
        seconds, calls = here.effort(), list(self._calls(here, agent, turn, len(past)))
        if not calls:
            here.race_with_cancel(run, seconds)
        await asyncio.sleep(seconds)
        return ModelResponse([TextPart(turn), *calls])

    def _calls(self, here, agent, turn, turns_before):
        if here.random.random() < (0.1, 0.6, 1)[turns_before]:
            return
        if agent == "desk" and here.random.random() < 0.2:
            here.ledger.plan(turn, "handoff")
            arguments = {"name": "expert", "message": f"{turn}.0"}
            yield ToolCallPart("handoff_to_agent", arguments, "call_0")
            return
        choices = ["lookup", "quote", "pay", *(["consult"] if agent == "desk" else [])]
        for place in range(here.random.randint(1, 3)):
            kind = here.random.choice(choices)
            call = here.ledger.plan(turn, kind, *here.fate_of(turn, kind))
            name, arguments = kind, {"call": call}
            if kind == "consult":
                name, arguments = "message_agent", {"name": "expert", "message": call}
            yield ToolCallPart(name, json.dumps(arguments), f"call_{place}")


class Router(NodeDef):
    """Fans out to the agents, and then answers or passes the run on."""

    async def run(self, ctx):
        here, past = world(), ctx.state.metadata or []
        results = {result.tag: result.value for result in ctx.callee_results}
        run, frame = ctx.correlation_id, ctx.idempotency_key
        turn = here.ledger.on_turn(current_process.get(), "router", run, frame, past, results)
        await asyncio.sleep(here.effort())
        ctx.state.metadata = [*past, turn]
        if here.random.random() < 0.25:
            here.ledger.plan(turn, "handoff")
            return TailCall(agent_input("desk"), ctx.state)
        if past:
            return turn
        agents = [here.random.choice(["desk", "expert"]) for _ in range(here.random.randint(1, 2))]
        calls = [here.ledger.plan(turn, "consult") for _ in agents]
        return [
            Call(agent_input(agent), ctx.state, body=call, tag=call, isolate_state=True)
            for agent, call in zip(agents, calls, strict=True)
        ]


async def read(record):
    return record.text()


async def whereabouts(ctx):
    return f"{ctx.correlation_id} {ctx.idempotency_key}"


async def sometimes_recover(ctx, report):
    if world().ledger.runs[ctx.correlation_id].recovers:
        return f"failed {report.error_type}"
    return None


@cache
def all_nodes():
    tools = [lookup, quote, pay]
    options = {
        "desk": {"peers": [Messaging("expert"), Handoff("expert")]},
        "expert": {},
        "triage": {"subscribe_topics": TICKETS, "publish_topic": TRIAGED, "prompt_from": read},
    }
    agents = [
        Agent(
            name,
            system_prompt=name,
            model_client=FickleModel(),
            tools=tools,
            permission=AskIfMarked(),
            on_callee_error=sometimes_recover,
            **options[name],
        )
        for name in options
    ]
    for agent in agents:
        agent.instructions(whereabouts)
    router = Router(node_id="router", subscribe_topics=None, on_callee_error=sometimes_recover)
    return [*agents, router, *tools]

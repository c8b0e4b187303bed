"""`@agent.output_validator`, `history_processors` and what else is written for pydantic-ai."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    BinaryImage,
    DeferredToolRequests,
    ModelRetry,
    NativeOutput,
    RunContext,
    TextOutput,
    ToolOutput,
)
from pydantic_ai.output import Choice, Choices

from calfkit import FaultTypes, GateResult, Messaging, NodeFaultError, Pricing, QualityGate
from calfkit.testing import MemoryMesh, tool_call
from harness.control import all_of, consult


class Ticket(BaseModel):
    subject: str


class Spam(BaseModel):
    subject: str


@dataclass
class Shop:
    banned: str


async def fault_from(running):
    with pytest.raises(NodeFaultError) as raised:
        await running
    return raised.value.report


async def test_validators_run_in_order_and_then_gates_and_seams(scripted, run):
    gate = QualityGate("order", lambda ctx, output: GateResult(output == "a12"))
    clerk = scripted("clerk", ["a"], gates=[gate], after_node=lambda ctx, output: output + "3")
    clerk.output_validator(lambda output: output + "1")

    @clerk.output_validator
    async def second(ctx, output):
        return output + ctx.deps["next"]

    assert (await run(clerk, deps={"next": "2"})).output == "a123"


async def test_model_is_told_a_validators_objection_and_answers_again(scripted, run):
    script = [Ticket(subject="gin"), Ticket(subject="tea")]
    clerk, retries = scripted("clerk", script, final_output_type=Ticket), []

    @clerk.output_validator
    def allowed(ctx: RunContext[Shop], output: Ticket) -> Ticket:
        retries.append((ctx.retry, ctx.tool_name))
        if output.subject == ctx.deps.banned:
            raise ModelRetry("We sell no gin.")
        return output

    assert (await run(clerk, output_type=Ticket, deps={"banned": "gin"})).output.subject == "tea"
    assert "We sell no gin." in clerk.asked[1].messages[-1].content
    assert retries == [(0, "final_result"), (1, "final_result")]


@pytest.mark.parametrize(
    ("shape", "answers"),
    [(Ticket, 3), (ToolOutput(Ticket, max_retries=0), 1), (ToolOutput(Ticket, max_retries=5), 6)],
)
async def test_validator_that_never_accepts_ends_the_run(scripted, run, add, shape, answers):
    script = [Ticket(subject="gin"), tool_call("add", a=1, b=1)] * 9
    clerk, last = scripted("clerk", script, final_output_type=shape, tools=[add]), []

    @clerk.output_validator
    def never(ctx, output):
        last.append(ctx.last_attempt)
        raise ModelRetry("No.")

    report = await fault_from(run(clerk, add))
    assert report.error_type == FaultTypes.AGENT_SELF_RETRY_EXHAUSTED
    assert last == [False] * (answers - 1) + [True]


@pytest.mark.parametrize("retries", [0, 5])
async def test_max_retries_counts_invalid_answers_too(scripted, run, retries):
    shape = ToolOutput(Ticket, name="file", max_retries=retries)
    clerk = scripted("clerk", lambda request: tool_call("file"), final_output_type=shape)
    assert (await fault_from(run(clerk))).error_type == FaultTypes.AGENT_SELF_RETRY_EXHAUSTED
    assert len(clerk.asked) == retries + 1


async def test_validator_that_breaks_is_an_error_of_the_agent(scripted, run):
    clerk = scripted("clerk", ["Hi."], on_node_error=lambda ctx, fault: fault.exception.type)
    clerk.output_validator(lambda output: 1 / 0)
    assert (await run(clerk)).output == "ZeroDivisionError"


@pytest.mark.parametrize("shape", [NativeOutput([Ticket, Spam]), [Ticket, Spam, str], Spam | None])
async def test_script_gives_an_object_in_any_mode(scripted, run, shape):
    clerk = scripted("clerk", [Spam(subject="gin")], final_output_type=shape)
    assert (await run(clerk, output_type=Ticket | Spam)).output == Spam(subject="gin")


@pytest.mark.parametrize(
    "shape",
    [
        [str, DeferredToolRequests],
        BinaryImage,
        Choices({"go": Choice(value=lambda: 1)}),
        [str, TextOutput(str.split)],
        TextOutput(lambda: None),
    ],
)
def test_output_type_that_would_not_mean_the_same_is_refused(scripted, shape):
    with pytest.raises(TypeError, match="final_output_type"):
        scripted("clerk", [], final_output_type=shape)


@pytest.mark.parametrize("function", [lambda: None, lambda a, b, c: None, "trim"])
def test_function_of_the_wrong_shape_is_refused_when_declared(scripted, function):
    with pytest.raises(TypeError, match=r"\(output\) or \(ctx, output\)"):
        scripted("clerk", []).output_validator(function)
    with pytest.raises(TypeError, match=r"\(messages\) or \(ctx, messages\)"):
        scripted("clerk", [], history_processors=[function])


async def test_processors_change_what_the_model_sees_and_not_what_is_stored(scripted, run):
    async def censor(ctx: RunContext[Shop], messages):
        for part in (part for message in ctx.messages for part in message.parts):
            part.content = part.content.replace(ctx.deps.banned, "***")
        return messages

    earlier = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    clerk = scripted("clerk", ["No."], history_processors=[lambda seen: seen[-1:], censor])
    result = await run(clerk, prompt="Any gin?", message_history=earlier, deps={"banned": "gin"})
    assert [message.content for message in clerk.asked[0].messages] == ["Any ***?"]
    stored = [message.content for message in result.message_history.to_messages()]
    assert stored == ["Hi.", "Hello.", "Any gin?", "No."]


async def test_processor_may_cut_between_a_call_and_its_result(scripted, run, add):
    script = [tool_call("add", a=1, b=2), "Three."]
    clerk = scripted("clerk", script, tools=[add], history_processors=[lambda seen: seen[-1:]])
    await run(clerk, add)
    [shown] = clerk.asked[1].messages
    assert (shown.role, shown.content) == ("user", "[add returned] 3")
    assert clerk.asked[1].instructions


@pytest.mark.parametrize("returned", [None, [], "Hi.", ["Hi."]])
async def test_processor_that_returns_no_messages_is_an_error(scripted, run, returned):
    clerk = scripted("clerk", ["Hi."], history_processors=[lambda seen: returned])
    assert (await fault_from(run(clerk))).exception.type == "TypeError"
    assert not clerk.asked


async def test_instructions_that_ask_for_a_run_context_get_typed_deps(scripted, run):
    clerk = scripted("clerk", ["Hi."], system_prompt="")

    @clerk.instructions
    def rules(ctx: RunContext[Shop]) -> str:
        return f"Sell no {ctx.deps.banned}."

    await run(clerk, deps={"banned": "gin"})
    assert clerk.asked[0].instructions == "Sell no gin."


async def test_error_says_what_the_failed_run_spent_with_its_peers(scripted):
    dollar_a_token = {"pricing": Pricing(1e6, 1e6)}
    script = [consult("peer"), RuntimeError("down")]
    front = scripted("front", script, peers=[Messaging("peer")], **dollar_a_token)
    async with MemoryMesh(front, scripted("peer", ["Fine."], **dollar_a_token)) as client:
        handle = await client.agent("front").start("Go.", progress=True)
        ends = [getattr(e, "event", None) for e in await all_of(handle.stream())]
        first, second = [end.usage for end in ends if getattr(end, "usage", None)]
        for read in handle.result, lambda: all_of(handle.text()):
            with pytest.raises(NodeFaultError) as raised:
                await read()
            assert raised.value.usage == first + second
            assert raised.value.usage.cost_usd == raised.value.usage.total_tokens > 0

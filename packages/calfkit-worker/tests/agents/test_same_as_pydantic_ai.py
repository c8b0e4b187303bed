"""The same conversations through a plain pydantic-ai agent and through Calfkit.

`docs/from-pydantic-ai.md` lists where the two differ. The last test shows those about answers.
"""

import enum
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import pydantic_ai
import pytest
from pydantic import BaseModel, Field, field_validator
from pydantic_ai import (
    ModelRetry,
    NativeOutput,
    PromptedOutput,
    RunContext,
    StructuredDict,
    TextOutput,
    Tool,
    ToolOutput,
    ToolReturn,
    UnexpectedModelBehavior,
)
from pydantic_ai.capabilities import ProcessHistory
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_core import to_jsonable_python
from typing_extensions import TypedDict

from calfkit import Agent, FaultTypes, NodeFaultError, agent_tool
from calfkit.testing import MemoryMesh
from calfkit.testing import tool_call as call

GAVE_UP = "gave up"


class Approved(BaseModel):
    """The claim is good."""

    reason: str


class Refused(BaseModel):
    reason: str


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Line(BaseModel):
    sku: str = Field(alias="SKU")
    cents: int = 0

    @field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        if dollars < 0:
            raise ModelRetry("Prices are positive.")
        return dollars * 100


class Tree(BaseModel):
    children: list["Tree"] = []


@dataclass
class Slot:
    day: date
    size: Size = Size.SMALL


class Totals(TypedDict):
    net: Decimal


@dataclass
class Deps:
    customer: str
    since: date


DEPS = Deps("ada", date(2030, 1, 2))


def tools_that_log(log):
    def add(a: int, b: int = 10) -> int:
        """Add.

        Args:
            a: The first.
        """
        log.append((a, b))
        return a + b

    async def book(day: date, size: Size, price: Decimal, tags: set[str] | None = None) -> Slot:
        log.append((day, size, price, tags))
        return Slot(day, size)

    def order(line: Line) -> dict:
        log.append(line)
        return {"cents": line.cents}

    def order_all(lines: list[Line], note: Annotated[str, Field(max_length=3)] = "") -> None:
        log.append((lines, note))

    def whoami(ctx: RunContext[Deps]) -> str:
        log.append((ctx.deps, ctx.tool_name, ctx.run_step))
        return ctx.deps.customer

    def flaky(ctx: RunContext[Deps]) -> str:
        log.append(ctx.retry)
        if not ctx.retry:
            raise ModelRetry("Once more.")
        return "fine"

    def rich() -> ToolReturn:
        return ToolReturn("value", content="More.", metadata={"secret": 1})

    return [Tool(tool) for tool in (add, book, order, order_all, whoami, flaky, rich)]


def answer(**args):
    return call("final_result", **args)


def shout(text: str) -> str:
    return text.upper()


def sign(ctx: RunContext[Deps], output):
    return f"{output}, {ctx.deps.customer}"


def second_time(ctx: RunContext[Deps], output):
    if not ctx.retry:
        raise ModelRetry("Again.")
    return output


def no_gin(output):
    if "gin" in str(output):
        raise ModelRetry("No gin.")
    return output


def as_a_line(output):
    return Line(SKU="tea", cents=output).sku


def file_claim(ctx: RunContext[Deps], reason: str, amount: int = 1) -> str:
    """File a claim."""
    if amount > 9:
        raise ModelRetry("Too much.")
    return f"{ctx.deps.customer}: {reason} x{amount}"


def approve(verdict: Approved) -> str:
    return verdict.reason


def last_three(messages):
    return messages[-3:] if len(messages) > 3 else messages


async def first_only(ctx: RunContext[Deps], messages):
    return messages[:1] if ctx.deps.customer == "ada" else messages


@dataclass
class Case:
    script: list
    output_type: Any = str
    read_as: Any = None
    validators: list = field(default_factory=list)
    processors: list = field(default_factory=list)


Verdict = Approved | Refused
NO, TEA, GIN = {"reason": "no"}, {"SKU": "tea", "cents": 5}, {"SKU": "gin"}
REFUSED_AS_TEXT = '{"result": {"kind": "Refused", "data": {"reason": "no"}}}'
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
ADD = call("add", a=1, b=2)

SAME = {
    "text": Case(["Hello."]),
    "text with spaces": Case(["  Hello.\n"]),
    "empty turn": Case([[], "Hello."]),
    "one call": Case([ADD, "Done."]),
    "text beside a call": Case([["Wait.", ADD], "Done."]),
    "default argument": Case([call("add", a=1), "Done."]),
    "coerced argument": Case([call("add", a="1", b=2.0), "Done."]),
    "arguments as text": Case([ToolCallPart("add", '{"a": 4}'), "Done."]),
    "broken arguments": Case([ToolCallPart("add", '{"a": '), ADD, "Done."]),
    "wrong argument": Case([call("add", a="one"), ADD, "Done."]),
    "unknown argument": Case([call("add", a=1, c=2), ADD, "Done."]),
    "unknown tool": Case([call("subtract"), ADD, "Done."]),
    "several calls": Case([[ADD, call("add", a=5), call("whoami")], "Done."]),
    "rich arguments": Case([call("book", day="2030-01-02", size="l", price=1.1, tags=["a"]), "."]),
    "model argument": Case([call("order", **TEA), "Done."]),
    "nested arguments": Case([call("order_all", lines=[TEA, GIN]), "Done."]),
    "constrained argument": Case([call("order_all", lines=[], note="long"), "Done."]),
    "typed deps": Case([ADD, call("whoami"), "Done."]),
    "tool asks again": Case([call("flaky"), call("flaky"), "Done."]),
    "tool return": Case([call("rich"), "Done."]),
    "model": Case([answer(**TEA)], Line),
    "model after a call": Case([ADD, answer(**TEA)], Line),
    "model as text": Case(['{"SKU": "tea", "cents": 5}'], Line),
    "invalid model": Case([answer(sku="tea"), answer(**TEA)], Line),
    "model asks again": Case([answer(SKU="tea", cents=-1), answer(**TEA)], Line),
    "prose for a model": Case(["Sure!", answer(**TEA)], Line),
    "never valid": Case([answer()] * 3, Line),
    "two answers": Case([[answer(**GIN), answer(**TEA)]], Line),
    "first answer invalid": Case([[answer(), answer(**TEA)]], Line),
    "recursive model": Case([answer(children=[{}])], Tree),
    "dataclass": Case([answer(day="2030-01-02")], Slot),
    "typed dict": Case([answer(net="1.50")], Totals),
    "dict": Case([answer(response={"a": "1"})], dict[str, int]),
    "list": Case([answer(response=[TEA])], list[Line]),
    "list as text": Case([answer(response='["tea", "milk"]')], list[str]),
    "number": Case([answer(response="7")], int),
    "enum": Case([answer(response="l")], Size),
    "literal": Case([answer(response="no")], Literal["yes", "no"]),
    "union": Case([call("final_result_Refused", **NO)], Verdict),
    "union as a list": Case([call("final_result_Refused", **NO)], [Approved, Refused], Verdict),
    "union with a number": Case([call("final_result_int", response=3)], Refused | int),
    "union with text": Case(['{"reason": "no"}'], Refused | str),
    "union with none": Case([call("final_result_None", response=None)], Refused | None),
    "nothing for none": Case([[]], str | None),
    "json schema": Case([answer(n=1)], StructuredDict(SCHEMA, name="Count"), dict),
    "tool output": Case(["{}", call("no", **NO)], ToolOutput(Refused, name="no"), Refused),
    "tool outputs": Case(
        [call("no", **NO)],
        [ToolOutput(Approved, name="yes"), ToolOutput(Refused, name="no", strict=True)],
        Verdict,
    ),
    "max retries": Case([answer()] * 4 + [answer(**TEA)], ToolOutput(Line, max_retries=4), Line),
    "no retries": Case([answer(), answer(**TEA)], ToolOutput(Line, max_retries=0), Line),
    "native": Case(["{}", '{"SKU": "tea", "cents": 5}'], NativeOutput(Line, strict=True), Line),
    "native list": Case(['{"response": [1]}'], NativeOutput(list[int]), list[int]),
    "native union": Case([REFUSED_AS_TEXT], NativeOutput([Approved, Refused]), Verdict),
    "prompted": Case(['Here:\n```json\n{"reason": "no"}\n```'], PromptedOutput(Refused), Refused),
    "prompted union": Case([ADD, REFUSED_AS_TEXT], PromptedOutput(Verdict, name="v"), Verdict),
    "text function": Case(["hello"], TextOutput(shout), str),
    "output function": Case([answer(reason="r", amount=10), answer(reason="r")], file_claim, str),
    "function of a model": Case([answer(**NO)], approve, str),
    "function or model": Case([call("final_result_Approved", **NO)], [approve, Line], str),
    "validators": Case(["hello"], validators=[shout, sign]),
    "validator asks again": Case(["gin", "tea"], validators=[no_gin]),
    "validator counts": Case([answer(**GIN), answer(**TEA)], Line, validators=[second_time]),
    "validator takes the second": Case([[answer(**GIN), answer(**TEA)]], Line, validators=[no_gin]),
    "validator never accepts": Case(["gin"] * 3, validators=[no_gin]),
    "validator validates": Case(["five", "5"], validators=[as_a_line]),
    "validator of none": Case([[]], str | None, validators=[sign]),
    "trimmed history": Case([ADD, ADD, ADD, "Done."], processors=[last_three]),
    "two processors": Case([ADD, "Done."], processors=[last_three, first_only]),
}


@dataclass
class Outcome:
    output: Any = None
    arguments: list = field(default_factory=list)
    results: list = field(default_factory=list)
    """For each request, the successful results of tools that the model was shown."""
    offered: Any = None


def model_for(case, outcome):
    turns = iter(case.script)

    def respond(messages, info):
        parts = [part for message in messages for part in message.parts]
        returns = [p for p in parts if p.part_kind == "tool-return" and p.outcome == "success"]
        own = [p for p in returns if p.tool_name in {tool.name for tool in info.function_tools}]
        outcome.results.append([p.model_response_str() or "(no output)" for p in own])
        asked = info.model_request_parameters
        outcome.offered = (
            [(t.name, t.description, t.parameters_json_schema) for t in info.function_tools],
            [(t.name, t.strict, t.outer_typed_dict_key) for t in info.output_tools],
            asked.output_mode,
            asked.output_object and (asked.output_object.name, asked.output_object.strict),
        )
        turn = next(turns)
        pieces = turn if isinstance(turn, list) else [turn]
        return ModelResponse(
            [
                TextPart(p) if isinstance(p, str) else ToolCallPart(p.tool_name, p.args)
                for p in pieces
            ]
        )

    return FunctionModel(respond)


async def through_pydantic_ai(case, **options):
    outcome = Outcome()
    agent = pydantic_ai.Agent(
        model_for(case, outcome),
        deps_type=Deps,
        output_type=case.output_type,
        tools=tools_that_log(outcome.arguments),
        capabilities=list(map(ProcessHistory, case.processors)),
        **options,
    )
    for validator in case.validators:
        agent.output_validator(validator)
    try:
        outcome.output = (await agent.run("Go.", deps=DEPS)).output
    except UnexpectedModelBehavior:
        outcome.output = GAVE_UP
    outcome.arguments.sort(key=repr)
    return outcome


async def through_calfkit(case):
    outcome = Outcome()
    tools = list(map(agent_tool, tools_that_log(outcome.arguments)))
    agent = Agent(
        "desk",
        model_client=model_for(case, outcome),
        final_output_type=case.output_type,
        tools=tools,
        history_processors=case.processors,
    )
    for validator in case.validators:
        agent.output_validator(validator)
    async with MemoryMesh(agent, *tools) as client:
        gateway = client.agent("desk", output_type=case.read_as or case.output_type)
        try:
            outcome.output = (await gateway.execute("Go.", deps=to_jsonable_python(DEPS))).output
        except NodeFaultError as error:
            assert error.report.error_type == FaultTypes.AGENT_SELF_RETRY_EXHAUSTED
            outcome.output = GAVE_UP
    outcome.arguments.sort(key=repr)
    return outcome


@pytest.mark.parametrize("name", SAME)
async def test_conversation_goes_the_same_way(name):
    theirs = await through_pydantic_ai(SAME[name], retries=2)
    ours = await through_calfkit(SAME[name])
    assert vars(ours) == vars(theirs)
    assert type(ours.output) is type(theirs.output)


def noted(messages):
    [first, *_] = messages[0].parts
    first.content += "!"
    return messages


def echo(ctx: RunContext[Deps], output):
    return ctx.messages[0].parts[0].content


@pytest.mark.parametrize(
    ("case", "theirs", "ours"),
    [
        (Case(["gin", "gin", "tea"], validators=[no_gin]), GAVE_UP, "tea"),
        (Case([[ADD, answer(response=0)], answer(response=3)], int), 0, 3),
        (Case([ADD, "."], processors=[noted], validators=[echo]), "Go.!!", "Go."),
        (Case(["[1]", answer(response=[2])], list[int]), [2], [1]),
    ],
    ids=["retries", "answer beside calls", "processed history", "bare JSON"],
)
async def test_differences_that_the_manual_lists(case, theirs, ours):
    assert (await through_pydantic_ai(case)).output == theirs
    assert (await through_calfkit(case)).output == ours

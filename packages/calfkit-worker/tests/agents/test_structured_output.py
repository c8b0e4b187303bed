"""`final_output_type`."""

import enum
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel, field_validator
from pydantic_ai import NativeOutput
from typing_extensions import TypedDict

from calfkit import DeserializationError, FaultTypes, NodeFaultError, Tools
from calfkit.testing import tool_call


class Refund(BaseModel):
    amount: Decimal
    due: date

    @field_validator("amount")
    @classmethod
    def is_positive(cls, amount):
        if amount <= 0:
            raise ValueError("a refund is positive")
        return amount


class Rejection(BaseModel):
    reason: str = "none given"


class Reply(BaseModel):
    response: str


class Tree(BaseModel):
    children: list["Tree"] = []


class Aliased(BaseModel):
    user_name: str = Field(alias="userName")


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    due: date
    pair: tuple[int, int]


@dataclass
class Point:
    x: int


class Totals(TypedDict):
    net: float


class Mood(enum.Enum):
    CALM = "calm"


REFUND = Refund(amount=Decimal("9.90"), due=date(2030, 1, 2))
SHAPES = [
    (Refund, REFUND),
    (Reply, Reply(response="Hi.")),
    (Tree, Tree(children=[Tree(children=[Tree()])])),
    (Aliased, Aliased(userName="ada")),
    (Strict, Strict(due=date(2030, 1, 2), pair=(1, 2))),
    (Point, Point(1)),
    (Totals, {"net": 1.5}),
    (dict[str, int], {"response": 1, "b": 2}),
    (dict, {}),
    (RootModel[list[int]], RootModel[list[int]]([1])),
    (list[Refund], [REFUND, REFUND]),
    (list[str], ["a", "b"]),
    (list[int], []),
    (tuple[int, str], (1, "a")),
    (set[int], {1, 2}),
    (int, 0),
    (float, 2.5),
    (bool, False),
    (date, date(2030, 1, 2)),
    (Mood, Mood.CALM),
    (Literal["yes", "no"], "no"),
    (Annotated[int, Field(gt=0)], 3),
    (Refund | Rejection, Rejection(reason="Too late.")),
    (Reply | Refund, Reply(response="Hi.")),
    (Refund | None, None),
    (Refund | str, "Which order?"),
    (Any, {"free": ["form"]}),
]


@pytest.mark.parametrize(("shape", "value"), SHAPES, ids=lambda thing: repr(thing)[:30])
async def test_an_output_of_any_common_shape_arrives_typed(scripted, run, shape, value):
    agent = scripted("clerk", [value], final_output_type=shape)
    output = (await run(agent, output_type=shape)).output
    assert (output, type(output)) == (value, type(value))


@pytest.mark.parametrize(
    ("shape", "text", "value"),
    [
        (Point, '{"x": 1}', Point(1)),
        (Point, ' ```JSON\r\n{"x": 1}\r\n``` ', Point(1)),
        (list[int], "[1, 2]", [1, 2]),
        (list[int], '{"response": [1, 2]}', [1, 2]),
        (int, "42\n", 42),
        (Mood, "calm\n", Mood.CALM),
        (Point | str, "42", "42"),
    ],
)
async def test_an_answer_written_as_text_is_accepted_if_it_fits(scripted, run, shape, text, value):
    agent = scripted("clerk", [text], final_output_type=shape)
    assert (await run(agent, output_type=shape)).output == value


async def test_an_invalid_answer_is_explained_to_the_model(scripted, run):
    wrong = tool_call("final_result", amount=-1, due="2030-01-02")
    agent = scripted("clerk", [wrong, "Sure thing!", REFUND], final_output_type=Refund)
    assert (await run(agent, output_type=Refund)).output == REFUND
    assert "a refund is positive" in agent.asked[1].messages[-1].content
    assert "final_result" in agent.asked[2].messages[-1].content


async def test_a_wrong_value_is_not_taken_for_a_model_of_defaults(scripted, run):
    script = [tool_call("final_result", response=7), Rejection(reason="No.")]
    agent = scripted("clerk", script, final_output_type=Rejection | None)
    assert (await run(agent, output_type=Rejection)).output.reason == "No."


async def test_a_model_that_never_fits_the_type_exhausts_its_retries(scripted, run):
    agent = scripted("clerk", lambda request: "Sure!", final_output_type=Refund)
    with pytest.raises(NodeFaultError) as raised:
        await run(agent)
    assert raised.value.report.error_type == FaultTypes.AGENT_SELF_RETRY_EXHAUSTED


async def test_the_caller_chooses_how_to_read_the_output(scripted, run):
    def clerk():
        return scripted("clerk", [Point(1)], final_output_type=Point)

    assert (await run(clerk())).output == '{"x":1}'
    assert (await run(clerk(), output_type=dict)).output == {"x": 1}
    with pytest.raises(DeserializationError, match="Refund"):
        await run(clerk(), output_type=Refund)


async def test_an_answer_beside_tool_calls_waits_for_their_results(scripted, run, results, add):
    script = [[Point(0), tool_call("add", a=1, b=2)], Point(3)]
    agent = scripted("clerk", script, final_output_type=Point, tools=[add])
    assert (await run(agent, add, output_type=Point)).output == Point(3)
    refused, added = results(agent)
    assert refused.startswith("Not accepted yet")
    assert added == "3"


async def test_a_conversation_goes_on_after_a_structured_answer(scripted, run):
    first = await run(scripted("clerk", [Point(1)], final_output_type=Point))
    again = scripted("clerk", [Point(2)], final_output_type=Point)
    await run(again, prompt="One more.", message_history=first.message_history)
    _, answer, accepted, prompt = again.asked[0].messages
    assert (answer.tool_calls[0].args, accepted.tool_call_id) == ({"x": 1}, answer.tool_calls[0].id)
    assert prompt.content == "One more."


def test_the_answer_tool_is_reserved_only_for_a_structured_output(scripted):
    scripted("clerk", [], tools=[Tools("final_result")])
    with pytest.raises(ValueError, match="built-in tool named 'final_result'"):
        scripted("clerk", [], tools=[Tools("final_result")], final_output_type=Point)


@pytest.mark.parametrize("shape", [[], None, [NativeOutput(Point), str], type("Plain", (), {})])
def test_an_output_type_with_no_schema_is_refused(scripted, shape):
    with pytest.raises(TypeError, match="final_output_type"):
        scripted("clerk", [], final_output_type=shape)
